_base_ = ["brinet_pascal_short.py"]

model = dict(exchange=None)
