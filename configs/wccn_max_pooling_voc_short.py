_base_ = ["wccn_3stage_voc_short.py"]

model = dict(loc_head=dict(pooling="max"))
