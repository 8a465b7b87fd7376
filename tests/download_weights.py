"""Download the pretrained weights that the tests use, so that no test waits for the network."""

from wsod_fss.fileio.weights import locate_weights

for name, filename in [
    ("timm/vit_small_patch14_reg4_dinov2.lvd142m", "model.safetensors"),
    ("timm/resnet18.a1_in1k", "model.safetensors"),
    ("facebook/sam2.1-hiera-tiny", "config.json"),
    ("facebook/sam2.1-hiera-tiny", "model.safetensors"),
]:
    locate_weights(name, filename)
