_base_ = ["_base_/voc07_vgg16.py"]

model = dict(
    type="wsod_fss.WCCN",
    loc_head=dict(type="LocationHead", hidden_channels=1024, pooling="avg"),
    seg_head=None,
    proposal_head=dict(type="CAMProposalGenerator"),
    mil_head=dict(
        type="MILHead",
        loss_type="softmax",
        roi_extractor=dict(type="RoIFeatureExtractor", vgg_weights="timm/vgg16.tv_in1k"),
    ),
)
