_base_ = ["wccn_dinov2_voc.py"]

model = dict(num_classes=80)
coco = dict(
    _delete_=True,
    type="wsod_fss.CocoTags",
    data_root="data/coco",
    limit=None,
    pipeline=_base_.test_dataloader.dataset.pipeline,
)
train_dataloader = dict(dataset=dict(coco, split="train"))
test_dataloader = dict(dataset=dict(coco, split="val", test_mode=True))
val_dataloader = dict(dataset=dict(coco, split="val", test_mode=True, limit=200))
val_evaluator = test_evaluator = [dict(type="CocoBoxMetric"), dict(type="TagMetric")]
corloc_split = None
