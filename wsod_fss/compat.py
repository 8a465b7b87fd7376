"""Workarounds for upstream packages. Importing this module loads none of them."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from wsod_fss.errors import InputError

OPENCV_REPAIR = "pip install --force-reinstall --no-deps opencv-contrib-python-headless"


class _MmcvOpsFallback(ModuleType):
    """Substitutes for `mmcv._ext`, which mmdet and mmseg import and mmcv-lite lacks."""

    @staticmethod
    def nms(boxes: Any, scores: Any, iou_threshold: float, offset: int) -> Any:
        """Return the indices that torchvision's NMS keeps."""
        from torchvision.ops import nms

        boxes = boxes.float()
        return nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_missing(*args: Any, **kwargs: Any) -> Any:
            hint = ", or pass use_torchvision=True" if name.startswith("roi_align_f") else ""
            raise InputError(f"The operator {name} needs compiled mmcv. Install it{hint}.")

        return raise_missing


def install_mmcv_ops_fallback() -> None:
    """Register a substitute for mmcv's compiled operators, unless they are installed."""
    mmcv = find_spec("mmcv")
    if mmcv is None or PathFinder.find_spec("_ext", mmcv.submodule_search_locations):
        return
    fallback = _MmcvOpsFallback("mmcv._ext")
    fallback.__spec__ = ModuleSpec("mmcv._ext", None)
    sys.modules.setdefault("mmcv._ext", fallback)


def require_ximgproc() -> Any:
    """Return `cv2.ximgproc`, which is empty where plain OpenCV overwrote the contrib build."""
    import cv2

    ximgproc = getattr(cv2, "ximgproc", None)
    if not hasattr(ximgproc, "createEdgeBoxes"):
        raise InputError(
            "Selective Search and EdgeBoxes need OpenCV's contrib build, but opencv-python "
            f"is installed over it. Run: {OPENCV_REPAIR}"
        )
    return ximgproc
