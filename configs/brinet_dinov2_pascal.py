_base_ = [
    "_base_/runtime.py",
    "_base_/pascal5i.py",
    "_base_/dinov2_small.py",
    "_base_/adamw_cosine.py",
]

model = dict(
    type="SimilarityBriNet",
    backbone=dict(out_indices=(5, 8, 10, 11)),
    exchange=dict(type="LabelExchange"),
    correlation=dict(type="KernelCorrelation"),
    decoder=dict(type="AffinityDecoder", region_rounds=2, linear_presence_head=True),
    zoom=dict(type="QueryZoom", size=420, min_presence=0),
    refinement=dict(type="OnlineRefinement", steps=5, threshold=0.8, lr=0.025),
)
load, pack = _base_.load, _base_.pack
resize = dict(type="ResizeToMultiple", size=420)
crop_boxes = [(0, 0, 1, 1), (0, 0, 1, 1), (0, 0.25, 0.7, 0.95), (0.3, 0.05, 1, 0.75)]
support_pipeline = [load, dict(type="CropAroundMask"), resize]
train_dataloader = dict(
    dataset=dict(
        pipeline=[load, dict(type="RandomChoiceCrop", crop_boxes=crop_boxes), resize, pack],
        support_pipeline=support_pipeline,
        absent_share=0.25,
        min_area=400,
        balance=0.5,
    )
)
# The head transfers to a finer grid, so only test queries pay for one. `source_size` keeps the
# pixels that `zoom` crops.
test_resize = dict(resize, size=504, source_size=1260)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        pipeline=[load, test_resize, pack], support_pipeline=support_pipeline, absent_share=0.3
    )
)
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(test_resize, size=s) for s in (504, 378, 630)], _base_.tta_flips, [pack]],
    ),
]
train_cfg = dict(type="ReproducibleLoop", max_iters=700)
optim_wrapper = dict(optimizer=dict(lr=5e-3), clip_grad=dict(max_norm=2))
