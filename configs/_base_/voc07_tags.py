# VOC2007's tags. Each config adds its pipelines and proposals. Types have the scope prefix
# where mmdet's inferencer builds them in its own scope.
load = dict(type="LoadImageFromFile")
pack = dict(type="wsod_fss.PackTagInputs")
tta_flips = [dict(type="RandomFlip", prob=0.0), dict(type="RandomFlip", prob=1.0)]
tta_model = dict(type="WeakDetTTAModel")
voc = dict(type="wsod_fss.VocTags", data_root="data/VOCdevkit", year=2007, limit=None)
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="ResumableSampler", group_size=8),
    dataset=dict(voc, split="trainval"),
)
test_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(voc, split="test", test_mode=True),
)
# Validation only logs. Its images are among the training images, but their boxes are not.
val_dataloader = dict(test_dataloader, dataset=dict(voc, split="val", test_mode=True, limit=200))
val_evaluator = [dict(type="VocBoxMetric")]
test_evaluator = [dict(type="VocBoxMetric"), dict(type="WeakMaskMetric"), dict(type="TagMetric")]
corloc_split = "trainval"
del voc
