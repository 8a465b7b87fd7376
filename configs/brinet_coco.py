_base_ = ["brinet_pascal.py"]

train_dataloader = dict(dataset=dict(source=dict(type="CocoMasks", data_root="data/coco")))
val_dataloader = test_dataloader = dict(
    dataset=dict(source=dict(type="CocoMasks", data_root="data/coco"))
)
