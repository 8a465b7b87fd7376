# DINOv2-B, support adaptation and SAM. The combination has no measured score.
_base_ = ["brinet_dinov2_adapted_pascal.py", "_base_/dinov2_base.py"]

model = dict(
    _base_.dinov2_base, adapter=_base_.dinov2_base_adapter, mask_refiner=dict(type="SAMMaskRefiner")
)
