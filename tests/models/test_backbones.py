import copy

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close

from wsod_fss.datasets.synthetic import draw_image
from wsod_fss.errors import InputError
from wsod_fss.models import ImagePreprocessor, SmallCNN
from wsod_fss.models.backbones.pretrained import read_weights
from wsod_fss.models.backbones.wrapper import BackboneWrapper, FrozenNetwork
from wsod_fss.models.layers.packed import compute_sigmoid_attention
from wsod_fss.runtime.device import cpu_supports_bf16

DINOV2 = "vit_small_patch14_reg4_dinov2"
CPU = torch.device("cpu")


def create_images(backbone, height, width):
    rgb, _ = draw_image(np.random.default_rng(0))
    preprocessor = ImagePreprocessor(backbone.mean, backbone.std, bgr_to_rgb=False)
    return preprocessor.stack_images([rgb[:height, :width]])


def load_timm_model(name, **options):
    with torch.device("meta"):  # Skips the random initialization.
        model = timm.create_model(name, **options)
    model.load_state_dict(read_weights(f"timm/{name}"), assign=True)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_pretrained_weights_are_saved_only_if_they_train(is_frozen, tmp_path):
    network, images = SmallCNN(), torch.randn(1, 3, 16, 16)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    backbone = BackboneWrapper({"type": "SmallCNN"}, str(tmp_path), is_frozen, torch.float32)
    assert len(backbone.state_dict()) == (0 if is_frozen else 6)
    assert backbone.train().training != is_frozen
    assert_close(backbone(images), network(images))


@pytest.mark.parametrize("scope", ["mmdet", "mmseg"])
def test_a_folded_resnet_equals_timms(scope):
    config = {"type": f"{scope}.ResNet", "depth": 18, "out_indices": (3,)}
    backbone = BackboneWrapper(config, "timm/resnet18.a1_in1k", True, torch.float32).train()
    images = create_images(backbone, 64, 64)
    expected = load_timm_model("resnet18.a1_in1k").forward_features(images)
    assert_close(backbone(images)[0], expected, atol=1e-3, rtol=1e-3)
    fused = backbone.frozen_network.get_fused_module(CPU, torch.float32)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in fused.modules())


def test_a_fused_copy_shares_memory_and_leaves_the_original_unchanged():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(4, 4)
    frozen = FrozenNetwork(torch.nn.Sequential(*layers).eval().requires_grad_(False))
    expected = copy.deepcopy(frozen.network.state_dict())
    assert frozen.get_fused_module(CPU, torch.bfloat16)[2].weight.dtype == torch.bfloat16
    fused = frozen.get_fused_module(CPU, torch.float32)
    assert fused[2].weight.data_ptr() == layers[2].weight.data_ptr()
    assert_close(frozen.network.state_dict(), expected, atol=0, rtol=0)


def test_dinov2_equals_timms_in_fp32_and_bf16():
    config = {"type": "ViTBackbone", "architecture": DINOV2, "out_indices": (11,)}
    backbone = BackboneWrapper(config, f"timm/{DINOV2}.lvd142m", True, torch.float32)
    images = create_images(backbone, 56, 70)
    reference = load_timm_model(f"{DINOV2}.lvd142m", dynamic_img_size=True)
    expected = reference.forward_features(images)[:, 5:]
    for dtype, min_similarity in [(torch.float32, 0.99999), (torch.bfloat16, 0.995)]:
        backbone.dtype = dtype
        tokens = backbone(images)[0].flatten(2).mT
        assert tokens.dtype == dtype
        assert torch.cosine_similarity(tokens.float(), expected, dim=2).mean() > min_similarity


def test_a_vit_without_pretrained_weights_is_initialized():
    config = {"type": "ViTBackbone", "architecture": "test_vit", "out_indices": (0,)}
    network = BackboneWrapper(config, None, False, torch.float32).network.network
    assert network.pos_embed.std().item() == pytest.approx(0.02, rel=0.1)
    assert network.cls_token.abs().max() < 1e-4


@given(st.integers(1, 40), st.sampled_from([0, 0.1, 1, 8, 40]), st.sampled_from([0, 30]))
def test_sigmoid_attention_is_softmax_attention(token_count, spread, offset):
    torch.manual_seed(token_count)
    dtype = torch.bfloat16 if cpu_supports_bf16() else torch.float32
    queries, keys, values = torch.randn(3, 2, 3, token_count, 16)
    parts = [part.to(dtype) for part in (queries * spread, keys + offset, values)]
    queries, keys, values = (part.double() for part in parts)
    expected = (queries @ keys.mT).softmax(dim=3) @ values
    assert (compute_sigmoid_attention(*parts) - expected).abs().mean() < 0.02


def test_missing_mismatched_or_corrupt_weights_are_named(tmp_path, monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr("wsod_fss.fileio.weights.hf_hub_download", raise_connection_error)
    save_file(SmallCNN(8).state_dict(), tmp_path / "narrow.safetensors")
    (tmp_path / "corrupt.safetensors").write_text("<html>")
    for name, message in [
        ("timm/absent", r'"timm/absent".*local \.safetensors'),
        (tmp_path / "narrow.safetensors", "do not match SmallCNN"),
        (tmp_path / "corrupt.safetensors", "not a valid safetensors file"),
    ]:
        with pytest.raises(InputError, match=message):
            BackboneWrapper({"type": "SmallCNN"}, str(name), True, torch.float32)
