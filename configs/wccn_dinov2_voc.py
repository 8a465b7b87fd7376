_base_ = [
    "_base_/runtime.py",
    "_base_/voc07_tags.py",
    "_base_/dinov2_small.py",
    "_base_/adamw_cosine.py",
]

model = dict(
    type="wsod_fss.WCCN",
    num_classes=20,
    loc_head=dict(
        type="LocationHead", pooling="top", topk=24, logit_range=(-1, 3), background_ratio=0.3
    ),
    seg_head=dict(type="SegmentationHead", foreground=0.5, background=0.3),
    proposal_head=dict(
        type="VotingProposalHead",
        test_voting=dict(
            threshold=0.2,
            merge_iou=0.72,
            support_iou_threshold=0.68,
            quality_power=2,
            support_prior=1,
            soft_nms_decay=0.2,
        ),
    ),
    mil_head=dict(
        type="MILHead",
        loss_type="sigmoid",
        instance_weight=0.5,
        roi_extractor=dict(
            type="RoIFeatureExtractor",
            pooling="MatrixRoIPool",
            reduced_channels=64,
            roi_size=3,
            hidden_channels=256,
            dropout=0.0,
        ),
    ),
    smoothing_rounds=3,
    object_threshold=0.45,
    stage_start_ratios=(0.15, 0.25),
    use_unsmoothed_maps=True,
    nms_iou=0.6,
    # Only their ratios rank the boxes. Their size puts the best threshold near 0.4.
    score_exponents=(0.2, 0.5, 0.2),
)
load, pack = _base_.load, _base_.pack
resize = dict(type="wsod_fss.ResizeToMultiple", size=448, keep_ratio=True, size_divisor=14)
train_dataloader = val_dataloader = test_dataloader = dict(
    dataset=dict(pipeline=[load, resize, pack])
)
tta_pipeline = [
    load,
    dict(
        type="TestTimeAug",
        transforms=[[dict(resize, size=s) for s in (448, 336, 560)], _base_.tta_flips, [pack]],
    ),
]
train_cfg = dict(type="ReproducibleLoop", epochs=4)
# At the base rate, a person's map stays on the face until the later stages have copied that.
location = {"loc_head.classifier.weight": dict(lr_mult=3, decay_mult=10)}
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=location))
custom_hooks = [
    dict(
        type="PseudoLabelHook",
        refiner=dict(type="CAMPseudoLabelRefiner"),
        start=0.4,
        relative_score_threshold=0.5,
    )
]
