# The recipe of `wsod-fss fit --sam`: halfway, SAM redraws the detector's boxes on tagged images.
_base_ = ["wccn_dinov2_mined_custom.py"]

custom_hooks = [
    *_base_.custom_hooks,
    dict(
        type="PseudoLabelHook",
        refiner=dict(type="SAMPseudoLabelRefiner"),
        start=0.5,
        relative_score_threshold=0.5,
    ),
]
train_cfg = dict(epochs=10)
