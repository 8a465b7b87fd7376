_base_ = ["brinet_pascal.py"]

# Only the global path is left.
model = dict(correlation=dict(strips=0))
