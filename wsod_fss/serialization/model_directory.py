"""A model directory: `model.json` (the metadata) and `model.safetensors` (the trained weights)."""

import json
from pathlib import Path
from typing import Any

from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.hashing import hash_file_cached
from wsod_fss.fileio.text import read_json
from wsod_fss.serialization.configs import restore_tuples
from wsod_fss.serialization.migrations import migrate_metadata
from wsod_fss.serialization.schema import FORMAT_VERSION, validate_metadata

METADATA_FILENAME, WEIGHTS_FILENAME = "model.json", "model.safetensors"
BUNDLED_MODELS = {
    name: Path(__file__).parents[1] / "weights" / name for name in ("segmenter", "detector")
}


def parse_metadata(stored: Any, origin: Path) -> dict[str, Any]:
    """Return validated metadata in the current format. `format_version` stays as stored."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{origin} is in format {version}, and this wsod_fss reads up to {FORMAT_VERSION}. "
            "Upgrade wsod_fss."
        )
    invalid = InputError(f"{origin} does not describe a model of wsod_fss. Copy the model again.")
    if version not in (1, FORMAT_VERSION):
        raise invalid
    try:
        metadata = migrate_metadata(stored) if version == 1 else stored
        validate_metadata(metadata, origin)
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise invalid from error
    return metadata | {"preprocessing": restore_tuples(metadata["preprocessing"])}


def write_model_directory(directory: Path, metadata: dict[str, Any], weights: bytes) -> None:
    """The metadata is written last and holds the weights' hash, so a partial write is detected."""
    write_atomically(directory / WEIGHTS_FILENAME, weights)
    weights_hash = hash_file_cached(directory / WEIGHTS_FILENAME)
    metadata = metadata | {"format_version": FORMAT_VERSION, "weights_fingerprint": weights_hash}
    text = json.dumps(metadata, indent=1, ensure_ascii=False)
    write_atomically(directory / METADATA_FILENAME, text + "\n")


def read_model_directory(directory: Path) -> dict[str, Any]:
    """Return the metadata, after checking it and the weights' hash."""
    for name in (METADATA_FILENAME, WEIGHTS_FILENAME):
        if not (directory / name).is_file():
            raise InputError(
                f"{directory} has no {name}. Name the directory that `fit` wrote, or WORK/model."
            )
    path = directory / METADATA_FILENAME
    metadata = parse_metadata(read_json(path), path)
    if metadata.get("weights_fingerprint") != hash_file_cached(directory / WEIGHTS_FILENAME):
        raise InputError(
            f"{directory / WEIGHTS_FILENAME} is truncated, or belongs to another model. "
            "Copy the directory again."
        )
    return metadata
