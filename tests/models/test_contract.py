"""OpenMMLab's model contract, for every model family."""

import copy

import pytest
import torch
from mmengine.logging import MessageHub
from mmengine.registry import DefaultScope
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from wsod_fss.errors import InputError

DETECTORS = ["WCCN", "VotingWCCN", "ProjectedWCCN", "WSDDN", "OICR"]
SEGMENTORS = ["BriNet", "CaNet", "PGNet", "SimilarityBriNet"]
LOSS_NAMES = {
    "WCCN": "loc seg mil",
    "ProjectedWCCN": "loc",
    "VotingWCCN": "loc background seg mil instance box iou",
    "WSDDN": "mil",
    "OICR": "mil refine1 refine2",
    "BriNet": "seg aux",
    "CaNet": "seg aux",
    "PGNet": "seg",
    "SimilarityBriNet": "seg aux presence",
}
OUTPUT_SHAPES = dict.fromkeys(["WCCN", "WSDDN", "OICR"], (2, 3, 12, 16)) | {
    "VotingWCCN": (2, 3, 3, 4),
    "ProjectedWCCN": (2, 3, 24, 32),
    "BriNet": (2, 1, 24, 32),
    "CaNet": (2, 1, 12, 16),
    "PGNet": (2, 1, 12, 16),
    "SimilarityBriNet": (2, 1, 16, 21),
}
for_all_families = pytest.mark.parametrize("family", DETECTORS + SEGMENTORS)


def run_model(model, batch, mode):
    return model(**model.data_preprocessor(batch), mode=mode)


@torch.no_grad()
def predict(model, batch):
    """Return each sample's predicted tensors."""
    return [
        [s.seg_logits.data, s.pred_presence]
        if model.task == "segmentation"
        else [s.pred_tag_scores, dict(s.pred_instances.items()), s.pred_class_maps]
        for s in model.test_step(batch)
    ]


def record_batch_sizes(model):
    batch_sizes = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


@for_all_families
def test_tensor_mode_needs_no_data_samples(family, build_model, create_batch):
    model = build_model(family)
    inputs, samples = model.data_preprocessor(create_batch(model)).values()
    output = model(inputs, None, "tensor")
    assert output.shape == OUTPUT_SHAPES[family]
    assert torch.equal(output, model(inputs, samples))
    with pytest.raises(RuntimeError, match='Invalid mode "train"'):
        model(inputs, samples, "train")


@for_all_families
def test_losses_reach_every_trainable_parameter(family, build_model, create_batch):
    model = build_model(family).train()
    losses = run_model(model, create_batch(model), "loss")
    assert set(losses) == {f"loss_{name}" for name in LOSS_NAMES[family].split()}
    model.parse_losses(losses)[0].backward()
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert [n for n, p in trainable.items() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize("family", DETECTORS)
def test_boxes_are_rescaled_to_the_original_image(family, build_model, create_batch):
    model = build_model(family)
    with torch.no_grad():
        rescaled = run_model(model, create_batch(model), "predict")[0].pred_instances
        sample = model.predict(**model.data_preprocessor(create_batch(model)), rescale=False)[0]
    assert_close(rescaled.bboxes, 2 * sample.pred_instances.bboxes)
    assert (rescaled.bboxes.amax(dim=0) <= torch.tensor([128, 96, 128, 96])).all()
    assert rescaled.scores.tolist() == sorted(rescaled.scores.tolist(), reverse=True)
    assert sample.pred_tag_scores.shape == (3,)


@pytest.mark.parametrize("family", SEGMENTORS)
def test_masks_have_the_original_size(family, build_model, create_batch):
    model = build_model(family)
    with torch.no_grad():
        sample = run_model(model, create_batch(model), "predict")[0]
    assert sample.pred_sem_seg.data.shape == (1, 96, 128)
    assert torch.equal(sample.pred_sem_seg.data.bool(), sample.seg_logits.data > 0)
    assert 0 < sample.pred_presence.item() < 1


@for_all_families
def test_inputs_of_one_shape_take_one_backbone_call(family, build_model, create_batch):
    model = build_model(family)
    batch_sizes = record_batch_sizes(model)
    for mode in ("tensor", "loss", "predict"):
        run_model(model, create_batch(model), mode)
    assert batch_sizes == [2 if family in DETECTORS else 6] * 3


@pytest.mark.parametrize("family", DETECTORS)
def test_detections_do_not_depend_on_the_batch(family, build_model, create_batch):
    model, shapes = build_model(family), [(48, 64), (64, 48), (48, 64)]
    expected = [predict(model, create_batch(model, [s], i))[0] for i, s in enumerate(shapes)]
    batch_sizes = record_batch_sizes(model)
    assert_close(predict(model, create_batch(model, shapes)), expected, atol=1e-3, rtol=1e-4)
    assert batch_sizes == [2, 1]


TEST_TIME_PARTS = {
    "zoom": {"zoom": {"type": "QueryZoom", "max_area": 1.0, "min_presence": -100}},
    "refinement": {
        "refinement": {"type": "OnlineRefinement", "steps": 2, "threshold": 5.0, "lr": 0.2},
        "test_cfg": {"refine": True},
    },
}


@pytest.mark.parametrize(
    ("family", "part"),
    [(family, None) for family in SEGMENTORS]
    + [(family, part) for family in ("BriNet", "SimilarityBriNet") for part in TEST_TIME_PARTS],
)
def test_masks_do_not_depend_on_the_batch(family, part, build_model, create_batch):
    plain, model = build_model(family), build_model(family, **TEST_TIME_PARTS.get(part, {}))
    for decoder in (plain.decoder, model.decoder) if part else ():
        # Refinement stops at an empty mask, so shift the outputs toward foreground.
        is_brinet = family == "BriNet"
        for layer in [decoder.decode] if is_brinet else [decoder.readouts, decoder.presence]:
            layer[-1].bias.data += 2
    expected = [predict(model, create_batch(model, [(48, 64)], index))[0] for index in range(2)]
    assert_close(predict(model, create_batch(model)), expected, atol=1e-4, rtol=1e-4)
    if part:
        assert (predict(plain, create_batch(plain))[0][0] - expected[0][0]).abs().max() > 1e-3


def test_episodes_of_several_shapes_are_refused(build_model, create_batch):
    model = build_model("CaNet")
    with pytest.raises(InputError, match=r"differ in shape.*--batch-size 1"):
        model.test_step(create_batch(model, [(48, 64), (64, 48)]))


@for_all_families
def test_a_deep_copy_is_equal_and_independent(family, build_model, create_batch):
    model = build_model(family)
    run_model(model, create_batch(model), "loss")
    expected, duplicate = predict(model, create_batch(model)), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(predict(duplicate, create_batch(model)), expected, rtol=0, atol=0)


@for_all_families
def test_to_moves_the_weights_and_the_inputs(family, build_model, create_batch):
    model = build_model(family).to("meta")
    inputs = model.data_preprocessor(create_batch(model))["inputs"]
    tensors = [*model.parameters(), *model.buffers(), *tree_leaves(inputs)]
    assert {tensor.device for tensor in tensors} == {model.device} == {torch.device("meta")}


@for_all_families
def test_bf16_approximates_fp32(family, build_model, create_batch):
    fp32, bf16 = build_model(family), build_model(family, precision="bf16")
    expected, actual = (run_model(m, create_batch(m), "tensor").float() for m in (fp32, bf16))
    assert 0 < (actual - expected).abs().max() < 0.03 * expected.abs().max()
    loss, _ = bf16.parse_losses(run_model(copy.deepcopy(bf16).train(), create_batch(bf16), "loss"))
    loss.backward()
    assert loss.isfinite()
    presence_index = int(family in SEGMENTORS)
    expected, actual = (
        predict(m.optimize_for_inference(), create_batch(m))[0][presence_index]
        for m in (fp32, bf16)
    )
    assert_close(actual, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *(("VotingWCCN", head) for head in ("loc_head", "seg_head", "proposal_head", "mil_head")),
        ("OICR", "roi_extractor"),
        ("BriNet", "exchange"),
        ("BriNet", "decoder"),
        ("SimilarityBriNet", "decoder"),
    ],
)
def test_a_heads_init_cfg_applies_to_that_head(family, head, build_model, get_model_config):
    init_cfg = {"type": "Constant", "val": 0.25, "layer": ["Linear", "Conv2d"]}
    model = build_model(family, **{head: get_model_config(family)[head] | {"init_cfg": init_cfg}})
    model.init_weights()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            assert bool((layer.weight == 0.25).all()) == name.startswith(f"{head}."), name


@for_all_families
def test_a_models_init_cfg_loads_a_checkpoint(family, build_model, tmp_path):
    expected = {key: value + 1 for key, value in build_model(family).state_dict().items()}
    torch.save(expected, tmp_path / "model.pth")
    init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "model.pth")}
    model = build_model(family, init_cfg=init_cfg)
    model.init_weights()
    assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@for_all_families
def test_mmdets_registry_builds_the_same_model(family, build_model, get_model_config):
    from mmdet.registry import MODELS

    expected, config = build_model(family).state_dict(), get_model_config(family)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(config | {"type": f"wsod_fss.{config['type']}"})
        assert DefaultScope.get_current_instance().scope_name == "mmdet"
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("iteration", "expected"), [(2, "loc"), (3, "loc seg"), (5, "loc seg"), (6, "loc seg mil")]
)
def test_stages_start_at_their_ratios(iteration, expected, build_model, create_batch, monkeypatch):
    hub = MessageHub("stage_schedule")
    hub.update_info_dict({"iter": iteration, "max_iters": 10})
    monkeypatch.setattr(MessageHub, "get_current_instance", lambda: hub)
    model = build_model("WCCN", stage_start_ratios=(0.3, 0.6))
    losses = run_model(model, create_batch(model), "loss")
    assert list(losses) == [f"loss_{name}" for name in expected.split()]


@pytest.mark.parametrize("mode", ["loss", "predict"])
def test_data_with_another_class_count_is_refused(mode, build_model, create_batch):
    model = build_model("WCCN", num_classes=4)
    with pytest.raises(InputError, match="num_classes is 4, but the data has 3"):
        run_model(model, create_batch(model), mode)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("WCCN", {"num_classes": None}, "Set model.num_classes"),
        ("WCCN", {"precision": "int8"}, 'precision is "int8"'),
        ("WCCN", {"cache_features": True}, "needs model.freeze_backbone"),
        ("WCCN", {"loc_head": {"type": "LocationHead", "pooling": "sum"}}, 'pooling is "sum"'),
        ("CaNet", {"test_cfg": {"mode": "slide"}}, 'no key "mode"'),
    ],
)
def test_invalid_arguments_are_named(family, overrides, message, build_model):
    with pytest.raises(InputError, match=message):
        build_model(family, **overrides)
