_base_ = ["_base_/pascal_short.py"]

model = dict(
    type="BriNet",
    normalize_by_area=True,
    exchange=dict(type="InformationExchange"),
    correlation=dict(type="NormalizedCorrelation", strips=3),
    decoder=dict(type="BriNetDecoder"),
)
