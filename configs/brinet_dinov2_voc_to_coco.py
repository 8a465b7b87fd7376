# Train on all of VOC's classes, and test on COCO's others. --data-root holds VOCdevkit and coco.
_base_ = ["brinet_dinov2_pascal.py"]

voc = dict(type="PascalMasks", subdirectory="VOCdevkit", split="train")
coco = dict(type="CocoMasks", subdirectory="coco", split="train")
combined = dict(_delete_=True, type="CombinedMasks", data_root="data")
in_voc = (
    *("airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("dining table", "dog", "horse", "motorcycle", "person", "potted plant", "sheep", "couch"),
    *("train", "tv"),
)
train_dataloader = dict(dataset=dict(source=dict(combined, sources=[voc]), fold=None))
val_dataloader = test_dataloader = dict(
    dataset=dict(
        source=dict(combined, sources=[coco]), fold=None, skip_classes=in_voc, min_area=2048
    )
)
