# Test-time adaptation to the support. Only the adapter reads block 2.
_base_ = ["brinet_dinov2_pascal.py"]

model = dict(
    backbone=dict(out_indices=(2, 5, 8, 10, 11)),
    skipped_levels=1,
    adapter=dict(type="SupportAdapter"),
)
val_dataloader = test_dataloader = dict(dataset=dict(with_support_sources=True))
