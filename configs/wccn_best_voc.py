# DINOv2-B, with pseudo labels from SAM. The combination has no measured score.
_base_ = ["wccn_dinov2_sam_voc.py", "_base_/dinov2_base.py"]

model = dict(_base_.dinov2_base)
