# The bundled head for --backbone large. It trains on COCO alone, so that a CPU suffices.
_base_ = ["brinet_dinov2_shipped_base.py"]

model = dict(
    backbone=dict(architecture="vit_large_patch14_reg4_dinov2", out_indices=(5, 11, 17, 21, 23)),
    pretrained="timm/vit_large_patch14_reg4_dinov2.lvd142m",
    adapter=dict(domain=dict(similarity_range=(0.14, 0.22), novelty_range=(0.34, 0.42))),
)
train_dataloader = dict(dataset=dict(source=dict(sources=[_base_.coco]), min_area=1000))
train_cfg = dict(max_iters=300)
