# The head that is bundled with the package. --data-root holds VOCdevkit and coco.
# It is tested on new images of classes that it knows, so its score is no benchmark figure.
_base_ = ["brinet_dinov2_adapted_pascal.py"]

# A little stricter, as users' images are less like the training images than a fold's are.
model = dict(presence_shift=-0.15)
voc = dict(type="PascalMasks", subdirectory="VOCdevkit", split="train")
coco = dict(type="CocoMasks", subdirectory="coco", split="train")
combined = dict(_delete_=True, type="CombinedMasks", data_root="data")
train_dataloader = dict(
    dataset=dict(source=dict(combined, sources=[voc, coco]), fold=None, min_area=1000)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(source=dict(combined, sources=[dict(voc, split="val")]), fold=None)
)
train_cfg = dict(max_iters=800)
