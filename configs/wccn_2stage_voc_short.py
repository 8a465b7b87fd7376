_base_ = ["wccn_3stage_voc_short.py"]

model = dict(seg_head=None)
