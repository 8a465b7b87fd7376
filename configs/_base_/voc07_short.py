# A frozen ResNet-50 on small images, whose features are cached, over a quick Selective Search.
_base_ = ["runtime.py", "voc07_tags.py", "adamw_cosine.py"]

model = dict(
    num_classes=20,
    backbone=dict(type="mmdet.ResNet", depth=50, out_indices=(2, 3)),
    pretrained="timm/resnet50.tv_in1k",
    cache_features=True,
    projector=dict(type="LevelProjector", channels=(192, 384)),
)
load, pack = _base_.load, _base_.pack
resize = dict(type="wsod_fss.ResizeToMultiple", size=384, keep_ratio=True, size_divisor=32)
proposals = dict(type="SelectiveSearch", mode="single", size=224)
generate = dict(type="wsod_fss.GenerateProposals", generator=proposals)
train_dataloader = dict(dataset=dict(proposals=proposals, pipeline=[load, resize, pack]))
val_dataloader = test_dataloader = dict(
    dataset=dict(proposals=proposals, pipeline=[load, generate, resize, pack])
)
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(resize, size=s) for s in (384, 288, 480)], _base_.tta_flips, [pack]],
    ),
]
train_cfg = dict(type="ReproducibleLoop", epochs=2)
optim_wrapper = dict(optimizer=dict(lr=2e-3))
