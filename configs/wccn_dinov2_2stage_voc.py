_base_ = ["wccn_dinov2_voc.py"]

model = dict(seg_head=None)
