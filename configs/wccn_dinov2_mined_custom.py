# The recipe of `wsod-fss fit`. It assumes no object size: each class's map, threshold and instance
# separation are chosen from the training images before the heads train.
_base_ = ["wccn_dinov2_custom.py"]

model = dict(
    neck=dict(type="WhiteningNeck", shrinkage=0.5),
    loc_head=dict(topk=8, background_ratio=0.0),
    seg_head=dict(_delete_=True, type="SigmoidMaskHead"),
    proposal_head=dict(
        _delete_=True,
        type="ExtentVotingHead",
        voting=dict(
            threshold=0.3,
            num_votes=320,
            max_per_class=60,
            merge_iou=0.78,
            support_iou_threshold=0.7,
            quality_power=2,
            activation_power=1,
            support_prior=1,
            full_fill_ratio=0.3,
            distinct_iou=0.4,
            soft_nms_decay=0.3,
        ),
    ),
    mil_head=None,
    assigner=dict(type="DenseTargetAssigner"),
    smoothing_rounds=0,
    object_threshold=None,
    score_exponents=(0.25, 0.5, 0),
    max_boxes=300,
)
train_dataloader = dict(batch_size=4, sampler=dict(group_size=4))
train_cfg = dict(epochs=8)
optim_wrapper = dict(optimizer=dict(lr=4e-3), clip_grad=dict(max_norm=2))
auto_scale_lr = dict(base_batch_size=4)
custom_hooks = [dict(type="InstanceMiningHook", miner=dict(type="InstanceMiner"))]
