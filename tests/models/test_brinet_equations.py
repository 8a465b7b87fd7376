"""Each of BriNet's equations against a slow, literal version."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from wsod_fss.models import (
    FeatureBatch,
    InformationExchange,
    MaskPrediction,
    MultiPathCorrelation,
    NormalizedCorrelation,
    OnlineRefinement,
)
from wsod_fss.models.losses.mask_losses import compute_cross_entropy
from wsod_fss.models.segmentors.structures import Shot
from wsod_fss.registry import MODELS


def compute_reference_transform(module, features, other):
    phi, psi, g = module.phi(features)[0], module.psi(other)[0], module.g(other)[0]
    positions = [(y, x) for y in range(features.shape[2]) for x in range(features.shape[3])]
    gathered = torch.zeros_like(phi)
    for i in positions:
        for j in positions:
            gathered[:, *i] += (phi[:, *i] @ psi[:, *j]) * g[:, *j] / len(positions)
    return module.project(gathered[None]) + features


def compute_reference_gate(module, masked):
    pooled = F.adaptive_avg_pool2d(masked, 1), F.adaptive_max_pool2d(masked, 1)
    return torch.sigmoid(sum(map(module.excite, pooled)))


@pytest.mark.parametrize("shots", [1, 3])
@torch.no_grad()
def test_exchange_is_equations_1_to_3(shots):
    module = InformationExchange(8).eval()
    torch.nn.init.normal_(module.project[1].weight)
    query = torch.randn(1, 8, 3, 4)
    supports = [torch.randn(1, 8, 3, 4) * (torch.rand(3, 4) > 0.4) for _ in range(shots)]
    gate = sum(compute_reference_gate(module, shot) for shot in supports) / shots
    expected_query = (
        sum(compute_reference_transform(module, query, shot) for shot in supports) / shots
    )
    expected_support = torch.cat(
        [compute_reference_transform(module, shot, query) for shot in supports]
    )

    actual = module(query, module.encode_support(torch.cat(supports), shots))

    assert_close(actual, (expected_query * gate, expected_support * gate))
    assert not torch.allclose(expected_query, query)


def test_correlation_is_equation_4():
    query, support = torch.randn(2, 2, 4, 45, 45)
    expected = torch.zeros_like(query)
    for episode in range(2):
        for window in [(45, 15), (15, 45), (45, 45)]:
            kernel = F.avg_pool2d(support[episode], window, stride=15)[:, None]
            expected[episode] += F.conv2d(query[episode], kernel, padding="same", groups=4)
    assert_close(MultiPathCorrelation(strips=3)(query, support), expected)


def test_the_normalized_global_path_sums_to_a_multiple_of_the_cosine():
    query, support = torch.randn(2, 4, 5, 5), 100 * torch.randn(2, 4, 5, 5)
    cosine = F.cosine_similarity(query, support.mean((2, 3), keepdim=True))
    actual = NormalizedCorrelation(strips=0)(query, support).sum(dim=1)
    assert_close(actual, (4**0.5 + 4) * cosine, atol=0.01, rtol=0)


def build_segmentor(model_type="BriNet", **options):
    parts = {
        "exchange": {"type": "InformationExchange"},
        "correlation": {"type": "MultiPathCorrelation"},
        "decoder": {"type": "BriNetDecoder"},
    }
    config = {"type": model_type, "backbone": {"type": "SmallCNN"}, "channels": 8}
    return MODELS.build(config | (parts if model_type == "BriNet" else {}) | options).eval()


@torch.no_grad()
def test_area_normalization_gives_the_same_kernel_for_any_object_size():
    model = build_segmentor(normalize_by_area=True)
    embedding = model.embed(model.extract_feat(torch.zeros(1, 3, 32, 32)))
    embedding.features = torch.rand(1, 8, 1, 1).expand(-1, -1, 8, 8)
    small, large = (F.pad(torch.ones(1, 1, n, n), (0, 32 - n) * 2).byte() for n in (8, 24))
    kernels = [
        model.exchange(embedding.features, model.encode_support([embedding], [mask]))[1]
        for mask in (small, large)
    ]
    assert_close(*(kernel.mean((2, 3)) for kernel in kernels), atol=1e-4, rtol=0)


@torch.no_grad()
def test_calibration_whitens_the_compressed_features_once():
    model, images = build_segmentor(pca_episodes=4), torch.randn(4, 3, 32, 32)

    def load_batch(index):
        query, masks = images[index, None], torch.ones(1, 1, 32, 32)
        return {"inputs": {"query": query, "support": query[None], "support_masks": masks}}

    model.calibrate(load_batch, 4, stride=1)
    model.calibrate(None, 4)  # A resumed run must keep its trained weights.
    samples = model.embed(model.extract_feat(images)).features.transpose(0, 1).flatten(1)
    assert_close(samples @ samples.mT / samples.shape[1], torch.eye(8), atol=1e-3, rtol=0)


def test_loss_is_the_sum_of_two_cross_entropies_without_ignored_pixels():
    final, auxiliary = torch.randn(2, 2, 2, 6, 6)
    gt_masks = torch.tensor([0, 1, 255], dtype=torch.uint8)[torch.randint(3, (2, 1, 6, 6))]
    prediction = MaskPrediction(final.diff(dim=1), [auxiliary.diff(dim=1)])
    expected = sum(
        F.cross_entropy(x, gt_masks[:, 0].long(), ignore_index=255) for x in (final, auxiliary)
    )
    assert_close(sum(build_segmentor().loss_by_feat(prediction, gt_masks).values()), expected)


def segment_query(model, query, support, mask):
    query, support = (model.embed(model.extract_feat(images)) for images in (query, support))
    logits = model.decode_query(query, model.encode_support([support], [mask])).logits
    return logits, F.interpolate(logits, mask.shape[2:], mode="bilinear")


@pytest.mark.parametrize("model_type", ["BriNet", "CaNet", "PGNet"])
def test_optimizing_for_inference_folds_batch_norms_and_changes_no_result(model_type):
    model, images, mask = (
        build_segmentor(model_type).train(),
        torch.randn(2, 2, 3, 32, 32),
        torch.ones(2, 1, 32, 32),
    )
    segment_query(model, *images, mask)  # Moves the batch norms' statistics.
    expected = segment_query(model.eval(), *images, mask)
    assert_close(segment_query(model.optimize_for_inference(), *images, mask), expected)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())


def run_reference_refinement(model, query, support, mask, steps, threshold):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.compress.parameters(), lr=0.5)
    for step in range(steps):
        coarse_logits, _ = segment_query(model, query, support, mask)
        pseudo = (
            F.interpolate(coarse_logits.sigmoid(), mask.shape[2:], mode="bilinear") > 0.5
        ).byte()
        coarse_logits, logits = segment_query(model, support, query, pseudo)
        iou = ((logits > 0) & (mask == 1)).sum() / ((logits > 0) | (mask == 1)).sum()
        if iou > threshold * (steps - 1) / (steps + step):
            break
        optimizer.zero_grad()
        compute_cross_entropy(coarse_logits, mask).backward()
        optimizer.step()
    else:
        step = steps
    return segment_query(model, query, support, mask)[0], step


def create_episode(model):
    """Random images, and a model shifted so that it predicts foreground on most pixels."""
    query, support = torch.randn(2, 1, 3, 32, 32)
    mask = torch.zeros(1, 1, 32, 32, dtype=torch.uint8)
    mask[..., 2:26, 4:] = 1
    last = model.decoder.decode[-1] if hasattr(model, "decoder") else model.context.aspp.conv_seg
    for _ in range(3):
        last.bias.data[-1] -= segment_query(model, query, support, mask)[0].quantile(0.1).detach()
    features = [FeatureBatch(model.backbone(images)) for images in (query, support)]
    return (query, support, mask), (features[0], [Shot(features[1], mask)])


@pytest.mark.parametrize(("threshold", "expected_steps"), [(5.0, 4), (1.0, 1), (0.1, 0)])
def test_refinement_is_equation_5_with_its_stop_rule(threshold, expected_steps):
    model = build_segmentor()
    pixels, encoded = create_episode(model)
    expected, steps = run_reference_refinement(model, *pixels, 4, threshold)
    assert steps == expected_steps
    assert_close(OnlineRefinement(4, threshold, lr=0.5)(model, *encoded).logits, expected)


@pytest.mark.parametrize("model_type", ["BriNet", "CaNet", "PGNet"])
def test_refining_one_episode_changes_nothing_in_the_next(model_type):
    model, refine = build_segmentor(model_type), OnlineRefinement(3, threshold=5.0, lr=0.5)
    pixels, episode = create_episode(model)
    before, plain = copy.deepcopy(model.state_dict()), segment_query(model, *pixels)[0]

    first, second = refine(model, *episode).logits, refine(model, *episode).logits

    assert not torch.equal(first, plain)
    assert torch.equal(first, second)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


@torch.no_grad()
def test_shots_average_their_similarities():
    """The mean of two orthogonal kernels would be more similar to the query than either is."""
    model = build_segmentor(exchange=None, correlation={"type": "NormalizedCorrelation"})
    model.decoder.forward = lambda correlation, *others: correlation
    query = model.embed(model.extract_feat(torch.rand(1, 3, 32, 32)))
    shots = torch.eye(8)[:2, :, None, None].expand(-1, -1, 8, 8)
    single = [model.decode_query(query, shot[None]) for shot in shots]
    assert_close(model.decode_query(query, shots), (single[0] + single[1]) / 2)
