_base_ = ["wccn_dinov2_voc.py"]

# A pass without SAM comes first, so that SAM is prompted with separated objects. SAM's masks
# then supervise a second cycle; the trained detector does not use it.
cam, sam = dict(type="CAMPseudoLabelRefiner"), dict(type="SAMPseudoLabelRefiner")
custom_hooks = [
    dict(
        type="PseudoLabelHook",
        refiner=cam,
        start=0.16,
        relative_score_threshold=0.5,
        copy_paste_ratio=0.12,
    ),
    dict(
        type="PseudoLabelHook",
        refiner=sam,
        start=0.38,
        relative_score_threshold=0.5,
        copy_paste_ratio=0.5,
    ),
]
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=2),
    dict(
        type="CosineRestartLR",
        periods=[37, 61],
        restart_weights=[1, 1],
        eta_min=0,
        begin=2,
        end=100,
    ),
]
model = dict(
    proposal_head=dict(hidden_channels=128, dilations=(1, 2, 4, 1)), stage_start_ratios=(0.06, 0.09)
)
train_cfg = dict(epochs=7)
