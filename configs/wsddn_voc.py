_base_ = ["_base_/voc07_vgg16.py"]

model = dict(
    type="wsod_fss.WSDDN",
    roi_extractor=dict(type="RoIFeatureExtractor", vgg_weights="timm/vgg16.tv_in1k"),
)
