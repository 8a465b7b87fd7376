_base_ = ["wccn_2stage_voc_short.py"]

model = dict(mil_head=None)
