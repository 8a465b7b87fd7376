# Overrides of `model` that replace DINOv2-S with DINOv2-B.
dinov2_base = dict(
    backbone=dict(architecture="vit_base_patch14_reg4_dinov2"),
    pretrained="timm/vit_base_patch14_reg4_dinov2.lvd142m",
)
# Wider tokens score lower on both measures of the domain shift.
dinov2_base_adapter = dict(
    domain=dict(type="DomainShift", similarity_range=(0.2, 0.3), novelty_range=(0.4, 0.52))
)
