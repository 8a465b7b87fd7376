_base_ = ["_base_/voc07_short.py"]

model = dict(
    type="wsod_fss.WSDDN",
    roi_extractor=dict(
        type="RoIFeatureExtractor",
        pooling="MatrixRoIPool",
        reduced_channels=128,
        roi_size=3,
        hidden_channels=256,
        dropout=0.1,
    ),
)
