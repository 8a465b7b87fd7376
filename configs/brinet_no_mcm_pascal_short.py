_base_ = ["brinet_pascal_short.py"]

# Only the global path is left.
model = dict(correlation=dict(strips=0))
