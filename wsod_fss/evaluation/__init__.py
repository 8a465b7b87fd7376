"""The registered metrics."""

from wsod_fss.evaluation.detection import CocoBoxMetric, CorLocMetric, TagMetric, VocBoxMetric
from wsod_fss.evaluation.few_shot import FewShotMetric
from wsod_fss.evaluation.weak_masks import WeakMaskMetric

__all__ = [
    "CocoBoxMetric",
    "CorLocMetric",
    "FewShotMetric",
    "TagMetric",
    "VocBoxMetric",
    "WeakMaskMetric",
]
