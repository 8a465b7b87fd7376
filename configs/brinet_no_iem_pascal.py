_base_ = ["brinet_pascal.py"]

model = dict(exchange=None)
