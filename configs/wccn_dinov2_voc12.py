# Tests on val. For the evaluation server, see docs/configs.md.
_base_ = ["wccn_dinov2_voc.py"]

train_dataloader = dict(dataset=dict(year=2012, split="train"))
val_dataloader = test_dataloader = dict(dataset=dict(year=2012, split="val"))
corloc_split = "train"
