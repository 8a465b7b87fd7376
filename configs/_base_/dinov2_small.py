model = dict(
    backbone=dict(
        type="ViTBackbone", architecture="vit_small_patch14_reg4_dinov2", out_indices=(8, 11)
    ),
    pretrained="timm/vit_small_patch14_reg4_dinov2.lvd142m",
    cache_features=True,
)
