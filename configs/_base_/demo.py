# A small network that trains from scratch, on the images that `wsod-fss demo` generates.
_base_ = ["runtime.py", "adamw_cosine.py"]

model = dict(backbone=dict(type="SmallCNN"), freeze_backbone=False)
log_level = "ERROR"
default_hooks = dict(progress=dict(type="wsod_fss.ProgressBarHook"))
