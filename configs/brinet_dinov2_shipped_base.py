# The bundled head for --backbone base. Each image's features serve as both query and support,
# so the backbone runs once per training image.
_base_ = ["brinet_dinov2_shipped.py", "_base_/dinov2_base.py"]

model = dict(_base_.dinov2_base, adapter=_base_.dinov2_base_adapter)
whole_image = [_base_.load, dict(_base_.resize, size=336)]
train_dataloader = dict(
    dataset=dict(pipeline=[*whole_image, _base_.pack], support_pipeline=whole_image, min_area=2048)
)
train_cfg = dict(max_iters=500)
