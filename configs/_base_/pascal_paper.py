# BriNet's augmentation and schedule.
_base_ = ["runtime.py", "pascal5i.py", "resnet50_few_shot.py"]

model = dict(channels=256)
load, pack = _base_.load, _base_.pack
resize = dict(type="ResizeToMultiple", size=353)
train_dataloader = dict(
    batch_size=16,
    num_workers=2,
    dataset=dict(
        pipeline=[
            load,
            dict(resize, size=list(range(353, 530))),
            dict(type="RandomFlip", prob=0.5),
            dict(type="mmseg.RandomRotate", prob=1.0, degree=30, pad_val=(104, 116, 124)),
            dict(type="mmseg.RandomCrop", crop_size=353),
            pack,
        ]
    ),
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=[load, resize, pack]))
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(resize, size=s) for s in (353, 305, 473)], _base_.tta_flips, [pack]],
    ),
]
train_cfg = dict(type="ReproducibleLoop", epochs=400, val_interval=5000)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=2e-2, momentum=0.9, weight_decay=5e-4))
param_scheduler = [dict(type="MultiStepLR", milestones=[150], gamma=0.1, end=400)]
auto_scale_lr = dict(enable=True, base_batch_size=16)
default_hooks = dict(time_estimate=dict(short_recipe="brinet_pascal_short.py"))
