"""Validating the training options of `fit`, without importing torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsod_fss.apis.backbone_names import check_backbone_name
from wsod_fss.errors import InputError
from wsod_fss.serialization.configs import iterate_dicts, normalize_config
from wsod_fss.serialization.model_directory import read_model_directory

BACKBONES = {
    name: {
        "type": "ViTBackbone",
        "architecture": f"vit_{name}_patch14_reg4_dinov2",
        "out_indices": out_indices,
    }
    for name, out_indices in [("small", [8, 11]), ("base", [8, 11]), ("large", [17, 23])]
}
MIN_INPUT_SIZE, MAX_INPUT_SIZE = 56, 1400


@dataclass(frozen=True)
class FitOptions:
    """The keywords of `fit` that determine the trained model; None selects the default.

    Attributes:
        init_metadata: The content of `init`'s model.json, or an empty dict.
        overrides: Config overrides, as for `--cfg-options`.
    """

    init: str | None
    init_metadata: dict[str, Any]
    epochs: int | None
    input_size: int | None
    backbone: str
    sam: bool
    precision: str
    seed: int
    overrides: dict[str, Any]


def parse_fit_options(
    init: str | os.PathLike | None,
    epochs: int | None,
    input_size: int | str,
    backbone: str | None,
    **others: Any,
) -> FitOptions:
    """Check the options. `init` supplies the default backbone and input size."""
    if epochs is not None and not (type(epochs) is int and epochs > 0):
        raise InputError(f"--epochs is {epochs!r}. Give an integer of at least 1.")
    check_backbone_name(backbone)
    text = str(input_size).strip().lower()
    size = int(text) if text.isdecimal() else None
    if text != "auto" and not MIN_INPUT_SIZE <= (size or 0) <= MAX_INPUT_SIZE:
        raise InputError(
            f'--input-size is "{input_size}". Give auto, or '
            f"{MIN_INPUT_SIZE} to {MAX_INPUT_SIZE} pixels."
        )
    metadata = read_model_directory(Path(init)) if init else {}
    if init:
        config = normalize_config(metadata["model"])
        name = next((k for k, value in BACKBONES.items() if value == config.get("backbone")), None)
        has_voting = "Voting" in config.get("proposal_head", {}).get("type", "")
        if not (name and has_voting and config.get("freeze_backbone", True)):
            raise InputError(f"--init {init}: not a DINOv2 detector. Pass a model from `fit`.")
        if backbone not in (None, name):
            raise InputError(f"--init {init} has the {name} backbone. Leave out --backbone.")
        steps = iterate_dicts(metadata["preprocessing"]["pipeline"])
        backbone, size = name, size or next((x["size"] for x in steps if "size" in x), None)
    path = str(Path(init).absolute()) if init else None
    return FitOptions(path, metadata, epochs, size, backbone or "small", **others)
