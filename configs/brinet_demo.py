_base_ = ["_base_/demo.py", "_base_/pascal5i.py"]

model = dict(
    type="BriNet",
    channels=24,
    dropout=0.0,
    exchange=dict(type="InformationExchange"),
    correlation=dict(type="MultiPathCorrelation"),
    decoder=dict(type="BriNetDecoder", skip_channels=8),
)
source = dict(type="SyntheticMasks")
load, pack = _base_.load, _base_.pack
resize = dict(type="ResizeToMultiple", size=64)
train_dataloader = dict(
    dataset=dict(
        source=source,
        pipeline=[
            load,
            resize,
            dict(type="RandomFlip", prob=0.5),
            dict(type="RotateEpisodeHue"),
            pack,
        ],
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(source=source, pipeline=[load, resize, pack], episodes=200)
)
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(resize, size=s) for s in (64, 48, 80)], _base_.tta_flips, [pack]],
    ),
]
train_cfg = dict(type="ReproducibleLoop", max_iters=800)
optim_wrapper = dict(optimizer=dict(lr=5e-3))
