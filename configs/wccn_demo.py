_base_ = ["_base_/demo.py", "_base_/voc07_tags.py"]

model = dict(
    type="wsod_fss.WCCN",
    num_classes=12,
    loc_head=dict(type="LocationHead", pooling="top", topk=24, logit_range=(-2, 2)),
    seg_head=dict(type="SegmentationHead", foreground=0.5, background=0.2),
    proposal_head=dict(type="CAMProposalGenerator", thresholds=(0.5,)),
    mil_head=dict(
        type="MILHead",
        loss_type="sigmoid",
        roi_extractor=dict(type="RoIFeatureExtractor", roi_size=3, hidden_channels=64, dropout=0.0),
    ),
    stage_start_ratios=(0.4, 0.6),
)
load, pack = _base_.load, _base_.pack
resize = dict(type="wsod_fss.ResizeToMultiple", size=96, keep_ratio=True, size_divisor=4)
dataset = dict(type="wsod_fss.SyntheticTagDataset", year=2012, pipeline=[load, resize, pack])
train_dataloader = dict(dataset=dict(dataset, split="train"))
val_dataloader = test_dataloader = dict(dataset=dict(dataset, split="val"))
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(resize, size=s) for s in (96, 72, 120)], _base_.tta_flips, [pack]],
    ),
]
corloc_split = "train"
train_cfg = dict(type="ReproducibleLoop", max_iters=1200)
optim_wrapper = dict(optimizer=dict(lr=5e-3))
