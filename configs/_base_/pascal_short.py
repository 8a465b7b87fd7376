# Narrow heads on small images, whose features are cached.
_base_ = ["runtime.py", "pascal5i.py", "resnet50_few_shot.py", "adamw_cosine.py"]

model = dict(
    backbone=dict(out_indices=(1, 2)),
    channels=64,
    dropout=0.1,
    pca_episodes=150,
    cache_features=True,
    foreground_weight=4,
    refinement=dict(steps=5, lr=0.01),
)
load, pack = _base_.load, _base_.pack
resize = dict(type="ResizeToMultiple", size=233)
train_dataloader = dict(
    dataset=dict(pipeline=[load, resize, pack], balance=1.0, min_area=2048, absent_share=0.15)
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=[load, resize, pack]))
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(resize, size=s) for s in (233, 201, 313)], _base_.tta_flips, [pack]],
    ),
]
train_cfg = dict(type="ReproducibleLoop", max_iters=800)
optim_wrapper = dict(
    optimizer=dict(lr=2e-3), paramwise_cfg=dict(custom_keys=dict(compress=dict(lr_mult=0.3)))
)
