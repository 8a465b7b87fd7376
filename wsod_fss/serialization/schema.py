"""The schema of `model.json`. Its limits bound what an edited file can allocate or iterate."""

from pathlib import Path
from typing import Any

from wsod_fss.errors import InputError

FORMAT_VERSION = 2
MAX_NUM_CLASSES = 10_000
# The largest value of each integer argument, or of each item of a list of them.
LIMITS = {
    **dict.fromkeys(["size", "size_divisor", "scale_divisor", "samples", "num_votes"], 4096),
    **dict.fromkeys(["channels", "hidden_channels", "reduced_channels", "width"], 8192),
    **dict.fromkeys(["skip_channels", "base_channels", "stem_channels", "embed_dim"], 8192),
    **dict.fromkeys(["steps", "iterations", "rounds", "region_rounds", "smoothing_rounds"], 200),
    **dict.fromkeys(["roi_size", "refinements", "strips", "grid_size", "dilations", "depth"], 200),
    **{"source_size": 16_384, "max_per_class": 1000, "num_classes": MAX_NUM_CLASSES},
}
_VALUE = {"$ref": "#/$defs/value"}
_PIPELINE = {"type": "array", "minItems": 2, "items": {"type": "object", "required": ["type"]}}
_SCHEMA = {
    "type": "object",
    "required": ["task", "classes", "model", "preprocessing", "trained_on"],
    "properties": {
        "task": {"enum": ["detection", "segmentation", "mmdet"]},
        "classes": {"type": "array", "items": {"type": "string"}, "maxItems": MAX_NUM_CLASSES},
        "model": {"type": "object", "required": ["type"], **_VALUE},
        "preprocessing": {
            "type": "object",
            "required": ["pipeline"],
            "properties": {"pipeline": _PIPELINE, "proposals": {"type": ["object", "null"]}},
            **_VALUE,
        },
        "trained_on": {"type": "object"},
        "score_threshold": {"type": "number", "minimum": 0, "maximum": 1},
        "score_thresholds": {
            "type": "array",
            "items": {"type": "number", "minimum": 0, "maximum": 1},
        },
        "image_sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 1},
            **{"minItems": 2, "maxItems": 2},
        },
        "pretrained_pin": {"type": "object", "required": ["revision", "hash"]},
    },
    "$defs": {
        "value": {
            "properties": {
                "scale": {"maximum": 4, "items": {"maximum": 4096}},
                **{
                    key: {
                        "type": ["integer", "array", "null"],
                        **(bounds := {"minimum": 1 if "size" in key else 0, "maximum": limit}),
                        "items": bounds,
                        "maxItems": 1000,
                    }
                    for key, limit in LIMITS.items()
                },
            },
            "additionalProperties": _VALUE,
            "items": _VALUE,
            "maxItems": 1000,
        }
    },
}


def validate_metadata(metadata: dict[str, Any], origin: Path) -> None:
    """Raise unless format-2 `metadata` follows the schema and is consistent."""
    from jsonschema import Draft202012Validator  # Deferred, as `--help` does not need it.

    errors = Draft202012Validator(_SCHEMA).iter_errors(metadata)
    if error := max(errors, key=lambda item: len(item.absolute_path), default=None):
        key = ".".join(map(str, error.absolute_path)) or "the top level"
        raise InputError(f"{origin}: {key}: {error.message[-200:]}. Restore the original file.")
    count, expected = len(metadata["classes"]), metadata["model"].get("num_classes")
    if len(metadata.get("score_thresholds", metadata["classes"])) != count:
        raise InputError(f"{origin}: score_thresholds needs {count} values, one for each class.")
    if metadata["task"] == "detection" and count != expected:
        raise InputError(
            f"{origin}: classes has {count} names, but model.num_classes is {expected}. "
            "Give one name for each class."
        )
