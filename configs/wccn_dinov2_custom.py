# Your own tagged images. --data-root holds train/ and val/; docs/custom_dataset.md has the layouts.
_base_ = ["wccn_dinov2_voc.py"]

model = dict(num_classes=None)
custom = dict(
    _delete_=True,
    type="wsod_fss.CustomTagDataset",
    data_root="data/custom",
    limit=None,
    pipeline=_base_.test_dataloader.dataset.pipeline,
)
train_dataloader = dict(dataset=dict(custom, data_prefix=dict(img="train"), ann_file="train.csv"))
val_dataloader = test_dataloader = dict(
    dataset=dict(custom, data_prefix=dict(img="val"), ann_file="val.csv", test_mode=True)
)
# VocBoxMetric reports a score only where ann_file has boxes.
val_evaluator = test_evaluator = [dict(type="VocBoxMetric"), dict(type="TagMetric")]
corloc_split = None
