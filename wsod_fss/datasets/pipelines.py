"""Building pipelines from their configs."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from mmengine.dataset import Compose

from wsod_fss.datasets.transforms.formatting import PackEpisodeInputs, PackTagInputs
from wsod_fss.datasets.transforms.geometric import (
    CropAroundMask,
    RandomChoiceCrop,
    RandomFlip,
    ResizeToMultiple,
)
from wsod_fss.datasets.transforms.loading import LoadImageFromFile, LoadTransformedImage
from wsod_fss.datasets.wrappers import list_leaf_datasets
from wsod_fss.errors import InputError
from wsod_fss.registry import TRANSFORMS

_CROPS = (RandomChoiceCrop, CropAroundMask)
_UNTRACKED_STEPS = {
    "mmcv": "Crop|Flip|Resize",
    "mmseg": "Crop|Flip|Resize|Rot|Mosaic|Albu",
    "mmdet": "Shift|Expand|MinIoU|CenterCrop|Affine|Mosaic|MixUp|CopyPaste|Albu|PackDetInputs",
}


def has_type(step: Any, name: str) -> bool:
    """Whether `step` is the config of the type `name`, under any scope."""
    return isinstance(step, dict) and str(step.get("type")).rpartition(".")[2] == name


def build_pipeline(configs: Sequence[Any]) -> Compose:
    """Build a pipeline without `GenerateProposals`, and fuse its leading steps where possible."""
    configs = [config for config in configs if not has_type(config, "GenerateProposals")]
    steps = [TRANSFORMS.build(config) if isinstance(config, dict) else config for config in configs]
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if isinstance(step, _CROPS) and not isinstance(following, ResizeToMultiple):
            raise InputError(f"{type(step).__name__} must be followed by ResizeToMultiple.")
    if not (steps and type(steps[0]) is LoadImageFromFile and steps[0].has_default_options):
        return Compose(steps)
    types = [*map(type, steps), None, None, None]
    end = 1 + (types[1] in _CROPS)
    if types[end] is not ResizeToMultiple:
        return Compose(steps)
    end += 1 + (types[end + 1] is RandomFlip)
    return Compose([LoadTransformedImage(steps[1:end]), *steps[end:]])


def get_cacheable_loader(pipeline: Compose) -> LoadTransformedImage | None:
    """Return the pipeline's fused loader, unless a later step may change the pixels."""
    loader, *others = pipeline.transforms
    only_packs = all(isinstance(step, PackTagInputs | PackEpisodeInputs) for step in others)
    return loader if isinstance(loader, LoadTransformedImage) and only_packs else None


def check_deterministic(dataset: Any, user: str) -> None:
    """Raise unless every pipeline of `dataset` gives whole images at one size, as `user` needs."""
    loaders = [get_cacheable_loader(leaf.pipeline) for leaf in list_leaf_datasets(dataset)]
    if not all(loader and loader.is_deterministic for loader in loaders):
        raise InputError(f"{user} needs a pipeline without augmentation, at one size.")


def derive_support_pipeline(configs: Sequence[dict]) -> list[dict]:
    """Return a query pipeline's first test-time variant, without the packing step."""
    steps = []
    for config in configs:
        is_tta = has_type(config, "TestTimeAug")
        steps += [variants[0] for variants in config["transforms"]] if is_tta else [config]
    return [step for step in steps if not re.search(r"Pack\w+Inputs", str(step["type"]))]


def get_support_pipeline(config: dict) -> Sequence[dict]:
    """Return a dataset config's `support_pipeline`, or the one that its `pipeline` implies."""
    return config.get("support_pipeline") or derive_support_pipeline(config["pipeline"])


def find_proposal_config(configs: Sequence[dict]) -> dict | None:
    """Return the generator of a pipeline's `GenerateProposals` step, if it has one."""
    return next(
        (step["generator"] for step in configs if has_type(step, "GenerateProposals")), None
    )


def check_proposals_follow(steps: Iterable[Any]) -> None:
    """Refuse steps that move pixels without recording `homography_matrix`, or drop proposals."""
    for step in steps:
        package, name = type(step).__module__.partition(".")[0], type(step).__name__
        # A wrapper iterates over its steps. A resize that draws its scale delegates to another.
        children = step if isinstance(step, Iterable) else getattr(step, "subroutines", None)
        if children or hasattr(step, "resize_cfg"):
            check_proposals_follow(children or [step.resize])
        elif re.search(_UNTRACKED_STEPS.get(package, "^$"), name):
            raise InputError(
                f"Proposals cannot follow {package}.{name}. Use ResizeToMultiple, RandomFlip, "
                "mmdet's Resize, RandomCrop, Rotate, ShearX or TranslateX, and PackTagInputs."
            )
