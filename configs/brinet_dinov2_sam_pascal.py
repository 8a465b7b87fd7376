_base_ = ["brinet_dinov2_pascal.py"]

# In testing only, so a model trained without it serves too.
model = dict(mask_refiner=dict(type="SAMMaskRefiner"))
