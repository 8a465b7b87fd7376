_base_ = ["_base_/pascal_short.py"]

model = dict(type="CaNet")
