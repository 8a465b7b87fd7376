_base_ = ["_base_/pascal_paper.py"]

model = dict(type="PGNet")
