# VGG16, trained with the heads, at five scales, over Selective Search.
_base_ = ["runtime.py", "voc07_tags.py"]

model = dict(
    num_classes=20,
    backbone=dict(type="VGG16Backbone"),
    pretrained="timm/vgg16.tv_in1k",
    freeze_backbone=False,
)
proposals = dict(type="SelectiveSearch")
generate = dict(type="wsod_fss.GenerateProposals", generator=proposals)
load, pack = _base_.load, _base_.pack
resize = dict(type="wsod_fss.ResizeToMultiple", size=688, keep_ratio=True, size_divisor=16)
train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    dataset=dict(
        proposals=proposals,
        pipeline=[
            load,
            dict(resize, size=[480, 576, 688, 864, 1200]),
            dict(type="RandomFlip", prob=0.5),
            pack,
        ],
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=2, dataset=dict(proposals=proposals, pipeline=[load, generate, resize, pack])
)
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[
            [dict(resize, size=s) for s in (688, 480, 576, 864, 1200)],
            _base_.tta_flips,
            [pack],
        ],
    ),
]
train_cfg = dict(type="ReproducibleLoop", epochs=60, val_interval=5000)
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(
        custom_keys=dict(backbone=dict(lr_mult=0.1), roi_extractor=dict(lr_mult=0.1))
    ),
    clip_grad=dict(max_norm=10),
)
param_scheduler = [dict(type="MultiStepLR", milestones=[40], gamma=0.1, end=60)]
auto_scale_lr = dict(enable=True, base_batch_size=2)
default_hooks = dict(
    checkpoint=dict(interval=5000),
    time_estimate=dict(short_recipe="wccn_3stage_voc_short.py"),
)
