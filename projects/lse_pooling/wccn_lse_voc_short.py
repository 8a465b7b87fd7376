_base_ = ["../../configs/wccn_3stage_voc_short.py"]

custom_imports = dict(imports=["projects.lse_pooling.lse_head"])
model = dict(loc_head=dict(_delete_=True, type="LogSumExpHead", sharpness=0.5))
