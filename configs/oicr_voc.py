_base_ = ["_base_/voc07_vgg16.py"]

model = dict(type="OICR", box_features=dict(type="BoxFeatures", vgg_weights="timm/vgg16.tv_in1k"))
