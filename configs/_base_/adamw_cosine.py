optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True),
)
# The schedule is stretched over the run, so these are percentages.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=5),
    dict(type="CosineAnnealingLR", begin=5, end=100),
]
auto_scale_lr = dict(enable=True, base_batch_size=8)
