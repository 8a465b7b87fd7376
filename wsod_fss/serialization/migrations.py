"""Format 1 to format 2, in memory: metadata, weights, checkpoints and work directories' configs."""

import re
import shutil
from pathlib import Path
from typing import Any

from wsod_fss.fileio.cache import get_cache_directory
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.serialization.configs import convert_to_json, iterate_dicts, restore_tuples

TYPES = {
    "BoxFeatures": "RoIFeatureExtractor",
    "ListedTags": "TagArrayDataset",
    "MapCandidates": "CAMProposalGenerator",
    "MapOutliner": "CAMPseudoLabelRefiner",
    "SamOutliner": "SAMPseudoLabelRefiner",
    "SamSharpener": "SAMMaskRefiner",
    "SceneMasks": "SyntheticMasks",
    "SceneTags": "SyntheticTagDataset",
    "VGG16Trunk": "VGG16Backbone",
    "ViTPatches": "ViTBackbone",
    "VotedCandidates": "VotingProposalHead",
}
VOTING_FIELDS = {
    **{name: name for name in ("threshold", "merge_iou", "quality_power", "distinct_iou")},
    "voters": "num_votes",
    "kept": "max_per_class",
    "agree_iou": "support_iou_threshold",
    "few_cells": "support_prior",
    "overlapped_share": "soft_nms_decay",
}
# Keyed by a part's role, not its type, so that plugins' inherited arguments are renamed too.
ARGUMENTS = {
    "model": {
        "box_features": "roi_extractor",
        "candidates": "proposal_head",
        "sharp_detection": "use_unsmoothed_maps",
        "sharpener": "mask_refiner",
        "stage_starts": "stage_start_ratios",
    },
    "loc_head": {"top_cells": "topk", "background_share": "background_ratio"},
    "mil_head": {"box_features": "roi_extractor", "form": "loss_type"},
    "roi_extractor": {"bins": "roi_size", "width": "hidden_channels"},
    "proposal_head": {"proposals_per_blob": "proposals_per_component"},
    "test_voting": VOTING_FIELDS,
    "decoder": {"plain_presence": "linear_presence_head"},
    "mask_refiner": {"blobs": "max_components"},
    "sampler": {"run_length": "group_size"},
}
HOOK_ARGUMENTS = {
    "outliner": "refiner",
    "min_share": "relative_score_threshold",
    "collages": "copy_paste_ratio",
}
ATTRIBUTES = {
    "encoder": "backbone",
    "box_features": "roi_extractor",
    "candidates": "proposal_head",
    "classify": "classifier",
    "localise": "detection_branch",
    "near": "local_conv",
    "alike": "affinity_proj",
    "whole": "global_proj",
    "seen": "num_samples",
}
# A renamed attribute's owner. Plugins may use the same names elsewhere.
_OWNERS = r"^(?:(?:loc_head|seg_head|mil_head|statistics|decoder\.blocks\.\d+)\.)?"


def _rename_keys(config: dict, names: dict[str, str]) -> dict:
    return {names.get(key, key): value for key, value in config.items()}


def _rename_types(config: Any, names: dict[str, str]) -> None:
    for node in iterate_dicts(config):
        scope, dot, name = str(node.get("type")).rpartition(".")
        if name in names and scope in ("", "wsod_fss"):
            node["type"] = scope + dot + names[name]


def _invert(names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _get_type(config: dict) -> str:
    return str(config.get("type")).removeprefix("wsod_fss.")


def _migrate_part(config: Any, role: str) -> Any:
    if not isinstance(config, dict):
        return config
    config = _rename_keys(config, ARGUMENTS.get(role, {}))
    if _get_type(config) == "VotedCandidates":
        config = _rename_keys(config, {"width": "hidden_channels", "detection": "test_voting"})
        if voting := {new: config.pop(old) for old, new in VOTING_FIELDS.items() if old in config}:
            config["voting"] = voting
    if _get_type(config) == "SelectiveSearch":
        config["order"] = "area"
    for key in ("tta_scales", "plain_indices"):
        config.pop(key, None)
    return {key: _migrate_part(value, key) for key, value in config.items()}


def _migrate_pipeline(steps: list[dict], pack: str | None, source_size: int | None = None) -> list:
    migrated: list[dict] = [{"type": "LoadImageFromFile"}]
    is_rgb = has_pixels = False
    for step in map(dict, steps):
        name, following = _get_type(step), []
        if name == "LoadPixels":
            has_pixels = True
            continue
        if name == "ChooseWindow":
            step = {"type": "RandomChoiceCrop", "crop_boxes": step["windows"]}
        elif name == "ZoomToMask":
            step["type"] = "CropAroundMask"
        elif name == "ChooseView":
            step = _rename_keys(step, {"multiple": "size_divisor"}) | {"type": "ResizeToMultiple"}
            step |= {"source_size": source_size} if source_size else {}
            if prob := step.pop("flip_prob", 0):
                following = [{"type": "RandomFlip", "prob": prob}]
        elif name == "mmseg.RandomRotate" and isinstance(step.get("pad_val"), list) and not is_rgb:
            step["pad_val"] = step["pad_val"][::-1]
        elif has_pixels and name != "mmseg.RandomCrop" and is_rgb == (name == "RotateEpisodeHue"):
            # Steps after LoadPixels received RGB; only RotateEpisodeHue now expects BGR.
            migrated.append({"type": "ReverseChannels"})
            is_rgb = not is_rgb
        migrated += [step, *following]
    migrated += [{"type": "ReverseChannels"}] * is_rgb
    return migrated + [{"type": pack}] * bool(pack)


def _migrate_dataset(dataset: dict, is_few_shot: bool, source_size: int | None = None) -> dict:
    dataset = _rename_keys(_migrate_part(dataset, "dataset"), {"listing": "ann_file"})
    pack = "PackEpisodeInputs" if is_few_shot else "PackTagInputs"
    dataset["pipeline"] = _migrate_pipeline(dataset["pipeline"], pack, source_size)
    if dataset.get("support_pipeline"):
        dataset["support_pipeline"] = _migrate_pipeline(dataset["support_pipeline"], None)
    for source in dataset.get("source", {}).get("sources", []):
        source["subdirectory"] = source.pop("folder")
    return dataset


def migrate_metadata(card: dict) -> dict:
    """Convert a format-1 `model.json`."""
    metadata = convert_to_json(card)
    if data := metadata["trained_on"].get("data"):
        metadata["trained_on"]["data"] = data.replace(" photos", " images")
    if metadata["task"] != "mmdet":
        metadata["model"] = _migrate_part(metadata["model"], "model")
        is_few_shot = metadata["task"] == "segmentation"
        metadata["preprocessing"] = _migrate_dataset(metadata["preprocessing"], is_few_shot)
        for step in metadata["preprocessing"]["pipeline"]:
            if is_few_shot and step["type"] == "ResizeToMultiple":
                step["source_pyramid"] = True
        _rename_types(metadata, TYPES)
    return metadata


def _rename_attributes(key: str, names: dict[str, str]) -> str:
    pattern = rf"({_OWNERS})({'|'.join(names)})\b"
    return re.sub(pattern, lambda match: match[1] + names[match[2]], key)


def migrate_weights(weights: dict[str, Any], metadata: dict) -> dict[str, Any]:
    """Rename the keys of a state dict that was stored with `metadata`, if that is in format 1."""
    if metadata["format_version"] > 1 or metadata["task"] == "mmdet":
        return weights
    return {_rename_attributes(key, ATTRIBUTES): value for key, value in weights.items()}


def _rename_training_settings(config: dict, is_inverse: bool) -> None:
    """Rename `optim_wrapper`'s custom keys and `custom_hooks`, in place."""
    tables = ATTRIBUTES, HOOK_ARGUMENTS, TYPES
    attributes, arguments, types = map(_invert, tables) if is_inverse else tables
    paramwise = config["optim_wrapper"].get("paramwise_cfg") or {}
    if keys := paramwise.get("custom_keys"):
        paramwise["custom_keys"] = {_rename_attributes(k, attributes): v for k, v in keys.items()}
    for index, hook in enumerate(config.get("custom_hooks") or []):
        if _get_type(hook) == "PseudoLabelHook":
            config["custom_hooks"][index] = _rename_keys(hook, arguments)
    _rename_types(config.get("custom_hooks"), types)


def is_format1_config(config: Any) -> bool:
    """Whether `config` is one that a format-1 run saved in its work directory."""
    nodes = iterate_dicts(config.get("train_dataloader")) if "experiment_name" in config else ()
    return any(_get_type(node) == "ChooseView" or "plain_indices" in node for node in nodes)


def migrate_config(stored: dict) -> dict:
    """Convert the config that a format-1 run saved in its work directory."""
    config = convert_to_json(stored)
    config["train_dataloader"]["sampler"] = _migrate_part(
        config["train_dataloader"]["sampler"], "sampler"
    )
    config["default_hooks"]["checkpoint"].setdefault("max_keep_ckpts", 2)
    if config.get("default_scope") != "wsod_fss":
        return restore_tuples(config)
    model, is_few_shot = config["model"], "source" in config["test_dataloader"]["dataset"]
    scales = model.get("tta_scales", (0.75, 1.0, 1.25))
    sizes = [3 * (model["zoom"].get("size") or 504)] if model.get("zoom") else []
    sizes += [model["sharpener"].get("size", 672)] if model.get("sharpener") else []
    for mode in ("train", "val", "test"):
        if loader := config.get(f"{mode}_dataloader"):
            source_size = max(sizes) if sizes and mode != "train" else None
            loader["dataset"] = _migrate_dataset(loader["dataset"], is_few_shot, source_size)
    config["model"] = _migrate_part(model, "model")
    load, resize, *_, pack = config["test_dataloader"]["dataset"]["pipeline"]
    divisor = 14 if _get_type(model["backbone"]) == "ViTPatches" else 16
    resizes = [resize | {"scale": s, "scale_divisor": divisor} for s in dict.fromkeys([1, *scales])]
    flips = [{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)]
    config["tta_pipeline"] = [load, {"type": "TestTimeAug", "transforms": [resizes, flips, [pack]]}]
    config["tta_model"] = {"type": "FewShotTTAModel" if is_few_shot else "WeakDetTTAModel"}
    _rename_training_settings(config, is_inverse=False)
    _rename_types(config, TYPES)
    return restore_tuples(config)


def _get_format1_settings(config: Any, card: dict) -> dict:
    keys = ("optim_wrapper", "param_scheduler", "custom_hooks")
    settings = convert_to_json({key: config.get(key) for key in keys}, ["init_cfg"])
    if card["task"] != "mmdet":
        _rename_training_settings(settings, is_inverse=True)
    return settings


def compute_format1_hash(config: Any, card: dict, dataset_size: int, content: str | None) -> str:
    """Return the `meta.recipe` that format 1 would have stored for a format-2 `config`."""
    trained_on = {key: value for key, value in card["trained_on"].items() if key != "wsod_fss"}
    settings = list(_get_format1_settings(config, card).values())
    return hash_json([settings, card | {"trained_on": trained_on}, [dataset_size, content]])


def copy_format1_pseudo_labels(config: Any, meta: dict, destination: Path) -> None:
    """Copy a checkpoint's pseudo labels from the cache, where format 1 kept them."""
    for hook in _get_format1_settings(config, meta["card"])["custom_hooks"] or []:
        settings = [meta["pseudo_labels"], hook.get("outliner"), hook.get("min_share", 0.6)]
        if (source := get_cache_directory("pseudo_labels", settings)).is_dir():
            shutil.copytree(source, destination, dirs_exist_ok=True)
