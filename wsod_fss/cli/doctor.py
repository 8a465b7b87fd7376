"""`doctor`. Each check does its own imports, so that an import error is reported as a failure."""

import platform
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from wsod_fss import __version__
from wsod_fss.cli.exit_status import EXIT_INVALID_INPUT, EXIT_SUCCESS
from wsod_fss.compat import OPENCV_REPAIR, require_ximgproc
from wsod_fss.errors import InputError

BACKBONE = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
LIBRARIES = (
    "numpy", "scipy", "PIL", "pycocotools.mask", "safetensors", "huggingface_hub",
    "jinja2", "filelock", "platformdirs",
    "jsonschema", "tqdm", "openpyxl", "matplotlib", "yaml", "tifffile",
    "imagecodecs", "skimage",
)  # fmt: skip
EXTRAS = {
    "app": ["flask", "pydantic", "waitress"],
    "sam": ["transformers"],
    "heic": ["pillow_heif"],
    "export": ["onnx", "onnxscript"],
}
REINSTALL_REMEDY = "Install wsod_fss again in a new virtual environment."


class Note(str):
    """An informational result, which does not fail its check."""


class Check(NamedTuple):
    """A diagnostic: `run` returns its result text or raises."""

    name: str
    run: Callable[[], str]
    remedy: str = REINSTALL_REMEDY
    """Printed for any exception but `InputError`, whose message includes a remedy."""


def _format_versions(*modules: str) -> str:
    return ", ".join(f"{name} {import_module(name).__version__}" for name in modules)


def _check_install() -> str:
    for module in LIBRARIES:
        import_module(module)
    return f"wsod_fss {__version__}, Python {platform.python_version()}"


def _check_opencv() -> str:
    version = _format_versions("cv2")
    try:
        require_ximgproc()
    except InputError as error:  # Only the papers' proposals need it.
        return Note(f"{version}. {error}")
    return f"{version}, with Selective Search"


def _check_openmmlab() -> str:
    for module in ("mmdet.models", "mmseg.models"):
        import_module(module)
    return _format_versions("mmengine", "mmcv", "mmdet", "mmseg")


def _check_device(args: Namespace) -> str:
    import torch

    from wsod_fss.runtime.device import choose_device

    device = choose_device(args.device)
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device}, {torch.get_num_threads()} threads"


def _check_precision(args: Namespace) -> str:
    import torch

    from wsod_fss.runtime.device import PRECISIONS, choose_device, choose_precision

    device = choose_device(args.device)
    dtype = PRECISIONS[choose_precision(args.precision, device)]
    ones = torch.ones(8, 8, device=device, dtype=dtype)
    if (ones @ ones)[0, 0].item() != 8:  # A build for another GPU fails only in a kernel.
        raise ArithmeticError("a matrix product returned an incorrect value")
    return str(dtype).removeprefix("torch.")


def _check_bundled_models() -> str:
    from wsod_fss.serialization.model_directory import BUNDLED_MODELS, read_model_directory

    for directory in BUNDLED_MODELS.values():
        read_model_directory(directory)
    return ", ".join(BUNDLED_MODELS)


def _check_backbone() -> str:
    from huggingface_hub import try_to_load_from_cache
    from safetensors import SafetensorError, safe_open

    path = try_to_load_from_cache(BACKBONE, "model.safetensors")
    download = f"hf download {BACKBONE} model.safetensors"
    if not isinstance(path, str):
        return Note(f"not cached; the first use downloads it. To work offline, run: {download}")
    try:
        with safe_open(path, "numpy"):
            return BACKBONE
    except SafetensorError:
        raise InputError(f"{path}: damaged. Run: {download} --force-download") from None


def _check_cache() -> str:
    from wsod_fss.fileio.cache import get_cache_root

    root = get_cache_root()
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root):
        return str(root)


def _check_extras() -> str:
    missing = [extra for extra, modules in EXTRAS.items() if not all(map(find_spec, modules))]
    if missing:
        return Note(f'optional, and not installed: pip install "wsod_fss[{",".join(missing)}]"')
    return ", ".join(EXTRAS)


def run_diagnostics(args: Namespace) -> int:
    """Run and print every check, and return the exit status."""
    torch_remedy = "Install a torch and torchvision built for each other and for this machine."
    checks = [
        Check("install", _check_install),
        Check("PyTorch", lambda: _format_versions("torch", "torchvision", "timm"), torch_remedy),
        Check("OpenCV", _check_opencv, f"Run: {OPENCV_REPAIR}"),
        Check("OpenMMLab", _check_openmmlab),
        Check("device", lambda: _check_device(args), torch_remedy),
        Check(
            "precision", lambda: _check_precision(args), "Try --precision fp32, or --device cpu."
        ),
        Check("models", _check_bundled_models),
        Check("backbone", _check_backbone),
        Check("cache", _check_cache, "Set WSOD_FSS_CACHE to a directory that you can write to."),
        Check("extras", _check_extras),
    ]
    passed = [_run_check(check) for check in checks]
    print("Ready." if all(passed) else "Fix the first failure: it may cause the others.")
    return EXIT_SUCCESS if all(passed) else EXIT_INVALID_INPUT


def _run_check(check: Check) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            message = check.run()
        status = "note" if isinstance(message, Note) else "ok"
    except InputError as error:
        status, message = "FAIL", str(error)
    except Exception as error:
        status, message = "FAIL", f"{type(error).__name__}: {error}. {check.remedy}"
    print(f"{status:<5}{check.name:<11}{' '.join(message.split())}", flush=True)
    return status != "FAIL"
