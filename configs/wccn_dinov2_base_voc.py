_base_ = ["wccn_dinov2_voc.py", "_base_/dinov2_base.py"]

model = dict(_base_.dinov2_base)
