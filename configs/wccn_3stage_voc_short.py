_base_ = ["_base_/voc07_short.py"]

model = dict(
    type="wsod_fss.WCCN",
    loc_head=dict(type="LocationHead", pooling="avg"),
    seg_head=dict(type="SegmentationHead", foreground=0.5, background=0.42),
    proposal_head=dict(
        type="CAMProposalGenerator",
        thresholds=(0.5, 0.7, 0.85),
        proposals_per_component=2,
        secondary_weight=0.3,
    ),
    mil_head=dict(
        type="MILHead",
        loss_type="sigmoid",
        roi_extractor=dict(
            type="RoIFeatureExtractor",
            pooling="MatrixRoIPool",
            reduced_channels=64,
            roi_size=3,
            hidden_channels=256,
            dropout=0.1,
        ),
    ),
    smoothing_level=0,
    smoothing_rounds=3,
    smoothing_temperature=0.15,
    stage_start_ratios=(0.25, 0.5),
    score_exponents=(1.0, 1.0, 0.25),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(loc_head=dict(lr_mult=3))))
