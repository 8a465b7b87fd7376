# Your own masks. --data-root holds train/ and val/; docs/custom_dataset.md has the layouts.
_base_ = ["brinet_dinov2_pascal.py"]

custom = dict(_delete_=True, type="CustomMasks", data_root="data/custom")
train_dataloader = dict(
    dataset=dict(source=dict(custom, images="train/images", masks="train/masks"), fold=None)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(source=dict(custom, images="val/images", masks="val/masks"), fold=None)
)
