"""The runner, and the registered loops and hooks."""

from wsod_fss.engine.hooks.calibration import CalibrationHook
from wsod_fss.engine.hooks.export import ModelExportHook
from wsod_fss.engine.hooks.feature_cache import FeatureCacheHook
from wsod_fss.engine.hooks.instance_mining import InstanceMiningHook
from wsod_fss.engine.hooks.monitoring import FiniteLossHook, ProgressBarHook, TimeEstimateHook
from wsod_fss.engine.hooks.pseudo_labels import PseudoLabelHook
from wsod_fss.engine.hooks.schedule import ScheduleHook
from wsod_fss.engine.hooks.visualization import VisualizationHook
from wsod_fss.engine.loops import ReproducibleLoop
from wsod_fss.engine.runner import Runner

__all__ = [
    "CalibrationHook",
    "FeatureCacheHook",
    "FiniteLossHook",
    "InstanceMiningHook",
    "ModelExportHook",
    "ProgressBarHook",
    "PseudoLabelHook",
    "ReproducibleLoop",
    "Runner",
    "ScheduleHook",
    "TimeEstimateHook",
    "VisualizationHook",
]
