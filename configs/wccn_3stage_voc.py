_base_ = ["wccn_2stage_voc.py"]

model = dict(seg_head=dict(_delete_=True, type="SegmentationHead", hidden_channels=512))
