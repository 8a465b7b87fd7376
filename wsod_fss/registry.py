"""Children of MMEngine's registries, in the scope "wsod_fss"."""

from typing import Any

from mmengine import registry as root
from mmengine.registry import DefaultScope, Registry

SCOPE = "wsod_fss"


class ScopedRegistry(Registry):
    """Resolves unprefixed types in this package, whichever default scope the caller has set."""

    def build(self, cfg: dict, *args: Any, **kwargs: Any) -> Any:
        """Build the part that `cfg["type"]` names."""
        with DefaultScope.overwrite_default_scope(SCOPE):
            return super().build(cfg, *args, **kwargs)


def _create_child(parent: Registry, package: str) -> Registry:
    return ScopedRegistry(parent.name, parent=parent, scope=SCOPE, locations=[f"{SCOPE}.{package}"])


MODELS = _create_child(root.MODELS, "models")
DATASETS = _create_child(root.DATASETS, "datasets")
TRANSFORMS = _create_child(root.TRANSFORMS, "datasets")
DATA_SAMPLERS = _create_child(root.DATA_SAMPLERS, "datasets")
TASK_UTILS = _create_child(root.TASK_UTILS, "proposals")
METRICS = _create_child(root.METRICS, "evaluation")
HOOKS = _create_child(root.HOOKS, "engine")
LOOPS = _create_child(root.LOOPS, "engine")
VISUALIZERS = _create_child(root.VISUALIZERS, "visualization")

# Empty, but without them MMEngine warns that it cannot find the scope.
_EMPTY_REGISTRIES = [
    _create_child(parent, "registry")
    for parent in (
        *(root.EVALUATOR, root.FUNCTIONS, root.LOG_PROCESSORS, root.OPTIM_WRAPPER_CONSTRUCTORS),
        *(root.OPTIM_WRAPPERS, root.OPTIMIZERS, root.PARAM_SCHEDULERS, root.VISBACKENDS),
        *(root.MODEL_WRAPPERS, root.WEIGHT_INITIALIZERS),
    )
]
