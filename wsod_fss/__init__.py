"""Weakly supervised object detection and few-shot segmentation, as an OpenMMLab plugin."""

from wsod_fss.compat import install_mmcv_ops_fallback

__version__ = "0.4.0"

# Here, so that it precedes every import of mmdet or mmseg, in spawned workers too.
install_mmcv_ops_fallback()
