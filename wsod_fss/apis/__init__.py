"""The Python interface. Names are imported on first use, as their imports take seconds."""

from importlib import import_module
from typing import Any

_MODULES = {
    "FewShotSegInferencer": "inferencers.segmentor",
    "WeakDetInferencer": "inferencers.detector",
    "evaluate": "testing",
    "export_onnx": "onnx_export",
    "fit": "fit_detector",
    "label_photos": "jobs",
    "load_config": "config",
    "run_demo": "demo",
    "score_predictions": "scoring",
    "train": "training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
