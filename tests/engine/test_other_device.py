"""Device mismatches and host synchronizations, checked without a GPU.

A `MockDeviceTensor` computes on the CPU but reports another device. By CUDA's rules it does not
mix with CPU tensors, and for MPS it is never float64 or passed to an operator that MPS lacks.
This says nothing of either backend's kernels; test_cuda.py covers CUDA's.
"""

from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from mmengine.dataset import pseudo_collate
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from wsod_fss.apis import FewShotSegInferencer, WeakDetInferencer, evaluate, train
from wsod_fss.registry import DATASETS, MODELS
from wsod_fss.serialization.configs import iterate_dicts

MOCK_DEVICE, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SYNCHRONIZING = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten.equal,
)


class MockDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=MOCK_DEVICE, **layout
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        return NotImplemented


class MockDeviceMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sync_count, self.operators = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_on_device = any(isinstance(x, MockDeviceTensor) for x in tensors)
        indices = args[1] if name in INDEXING else ()
        cpu_inputs = [x for x in tensors if type(x) is not MockDeviceTensor and x.dim()]
        if is_on_device and name is not aten.copy_ and {*map(id, cpu_inputs)} - {*map(id, indices)}:
            raise RuntimeError(f"{op} mixes devices")
        if is_on_device:
            self.operators.add(op.name())
        target = kwargs.get("device") or (MOCK_DEVICE if is_on_device else CPU)
        has_mask_index = any(
            isinstance(x, MockDeviceTensor) and x.dtype == torch.bool for x in indices
        )
        self.sync_count += is_on_device and (
            target == CPU or name in SYNCHRONIZING or has_mask_index
        )
        if "device" in kwargs:
            kwargs["device"] = CPU
        cpu_args, cpu_kwargs = tree_map_only(
            MockDeviceTensor, lambda x: x.cpu_tensor, (args, kwargs)
        )
        result = op(*cpu_args, **cpu_kwargs)
        if target == CPU or (name is aten.copy_ and type(args[0]) is not MockDeviceTensor):
            return result
        if any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves(result)):
            raise RuntimeError(f"{op} gives float64")
        if op._schema.is_mutable and result is cpu_args[0]:
            return args[0]
        return tree_map_only(torch.Tensor, MockDeviceTensor, result)


class LiteralTensorMode(TorchFunctionMode):
    """Torch drops the values of a tensor that is created on "meta", and cannot list them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, args[0] if args else None
        if function is torch.Tensor.new_tensor and isinstance(first, MockDeviceTensor):
            return torch.tensor(args[1], dtype=first.dtype).to(MOCK_DEVICE)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == MOCK_DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(MOCK_DEVICE)
        if function is torch.Tensor.tolist:
            return first.cpu().tolist()
        return function(*args, **kwargs)


@pytest.fixture(scope="module")
def operators_without_mps():
    """The operators whose dispatch table in this PyTorch has neither an MPS nor a generic entry."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text("utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    functions = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has_mps_kernel(entry):
        delegate = functions.get(entry.get("structured_delegate"), {})
        keys = ", ".join([*entry.get("dispatch", {}), *delegate.get("dispatch", {})]).split(", ")
        return keys == [""] or "MPS" in keys or any(key.startswith("Composite") for key in keys)

    return {f"aten::{name}" for name, entry in functions.items() if not has_mps_kernel(entry)}


@pytest.fixture
def mock_device(monkeypatch, operators_without_mps):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))
    # Torch's modes do not apply to other threads, and `parallel_map` starts none under MPS.
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1)
    with LiteralTensorMode(), MockDeviceMode() as mode:
        yield mode
    assert not mode.operators & operators_without_mps


def test_the_mock_device_refuses_and_counts_like_a_gpu(mock_device, operators_without_mps):
    ones = torch.ones(2, device=MOCK_DEVICE)
    with pytest.raises(RuntimeError, match="mixes"):
        ones + torch.ones(2)
    with pytest.raises(RuntimeError, match="float64"):
        ones.double()
    assert (ones * torch.tensor(2))[torch.tensor([0])].tolist() == [2]
    assert mock_device.sync_count == 1
    assert "aten::mul.Tensor" in mock_device.operators
    assert "aten::mkldnn_linear" in operators_without_mps


@pytest.fixture
def load_small_config(load_tiny_config, tmp_path):
    """Load a real config, with a small backbone, 64 px inputs and the generated images."""

    def load(name, **flags):
        config = load_tiny_config(f"{name}.py", limit=4, **flags)
        if "custom" in name:
            voc = load_tiny_config("wccn_dinov2_voc.py", limit=4)
            config.model.num_classes = 12
            for key in ("train_dataloader", "test_dataloader"):
                config[key].dataset = voc[key].dataset
        if "dinov2" in name:
            config.model.backbone.update(architecture="test_vit", out_indices=(0, 1, 2))
            (vit := MODELS.build(config.model.backbone)).init_weights()
            save_file(vit.network.state_dict(), tmp_path / "vit.safetensors")
            config.model.pretrained = str(tmp_path / "vit.safetensors")
        else:
            config.model.backbone = {"type": "SmallCNN", "channels": 8}
            config.model.pretrained = None
        config.model.update({"num_classes": 12} if "voc" in name else {})
        config.val_dataloader = config.val_cfg = config.val_evaluator = config.corloc_split = None
        for loader in (config.train_dataloader, config.test_dataloader):
            loader.update(num_workers=0, batch_size=2, persistent_workers=False)
        overrides = {
            "VocTags": {"type": "SyntheticTagDataset", "year": 2012, "split": "train"},
            "PascalMasks": {"type": "SyntheticMasks"},
            "ResizeToMultiple": {"size": 64, "size_divisor": 16},
            "SelectiveSearch": {"size": 48},
            "RoIFeatureExtractor": {"hidden_channels": 8, "vgg_weights": None},
            "BriNet": {"channels": 8},
            "QueryZoom": {"size": 64, "max_area": 1.0, "min_presence": -100},
            "OnlineRefinement": {"steps": 1},
        }
        for node in iterate_dicts([config.model, config.train_dataloader, config.test_dataloader]):
            node.update(overrides.get(str(node.get("type")).rpartition(".")[2], {}))
        return config

    return load


@pytest.mark.parametrize(
    ("name", "max_sync_count"),
    [
        ("brinet_pascal", 0),
        ("brinet_dinov2_pascal", 0),
        ("wccn_3stage_voc", 2),
        ("wccn_dinov2_voc", 2),
        ("oicr_voc_short", 0),
    ],
)
def test_a_step_synchronizes_a_fixed_number_of_times(
    mock_device, load_small_config, name, max_sync_count, monkeypatch
):
    monkeypatch.setattr("wsod_fss.models.detectors.wccn.get_training_progress", lambda: 1)
    config = load_small_config(name)
    dataset = DATASETS.build(config.train_dataloader.dataset)
    model = MODELS.build(config.model).to(MOCK_DEVICE)
    batch = pseudo_collate([dataset[index] for index in range(3)])
    mock_device.sync_count = 0
    sum(model(**model.data_preprocessor(batch, True), mode="loss").values()).backward()
    assert mock_device.sync_count <= max_sync_count


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize(
    "name", ["brinet_dinov2_pascal", "wccn_dinov2_voc", "wccn_dinov2_mined_custom"]
)
def test_training_testing_and_inference_agree_with_the_cpu(
    mock_device, load_small_config, name, synthetic_root
):
    config, is_few_shot = load_small_config(name, device="meta", max_iters=3), "brinet" in name
    config.test_dataloader.dataset.limit = 1 if is_few_shot else 4
    config.optim_wrapper.optimizer.fused = False
    model_directory = train(config)
    image = synthetic_root / "VOC2012/JPEGImages/val_0000.jpg"

    def compute_outputs(device):
        config.update(device=device, precision="fp32")
        metrics = evaluate(config, model_directory, refine=is_few_shot)
        options = {"device": device, "precision": "fp32"}
        if not is_few_shot:
            detections = WeakDetInferencer(model_directory, score_thr=0, **options)(image)
            return metrics["per_class"], detections.scores[:3]
        segmentor = FewShotSegInferencer(model_directory, **options)
        segmentor.set_support([(image, (20, 20, 90, 70))])
        return metrics["per_class"], segmentor(image).score_maps

    for actual, expected in zip(compute_outputs("meta"), compute_outputs("cpu"), strict=True):
        assert actual == pytest.approx(expected, abs=0.01)
