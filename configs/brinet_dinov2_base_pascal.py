_base_ = ["brinet_dinov2_pascal.py", "_base_/dinov2_base.py"]

model = dict(_base_.dinov2_base)
