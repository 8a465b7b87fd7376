"""Finding pretrained weight files, and pinning them by revision and hash."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from wsod_fss.errors import InputError
from wsod_fss.fileio.hashing import hash_file_cached


def locate_weights(
    name: str, filename: str = "model.safetensors", revision: str | None = None
) -> Path:
    """`name` is a Hugging Face model, a directory with that layout, or a .safetensors file."""
    for path in (Path(name) / filename, Path(name)):
        if path.is_file():
            return path
    try:
        cached = try_to_load_from_cache(name, filename, revision=revision)
        is_cached = isinstance(cached, str)
        return Path(
            str(cached) if is_cached else hf_hub_download(name, filename, revision=revision)
        )
    except Exception as error:  # The hub client raises its transport's errors as well as its own.
        raise InputError(
            f'Cannot get the weights "{name}" ({type(error).__name__}). Check the name and the '
            "connection to huggingface.co, or name a local .safetensors file."
        ) from error


def pin_weights(name: str) -> dict[str, str | None]:
    """Return the `revision` (None for a local file) and the content `hash` of these weights."""
    path = locate_weights(name)
    revision = path.parent.name if path.parent.parent.name == "snapshots" else None
    return {"revision": revision, "hash": hash_file_cached(path)}


def locate_pinned_weights(name: str, pin: dict) -> Path:
    """Return the file of `name` that `pin_weights` described, or raise if its content changed."""
    path = None
    with suppress(InputError):  # A mirror may serve only the main branch.
        path = locate_weights(name, revision=pin["revision"])
    path = path or locate_weights(name)
    if (actual := hash_file_cached(path)) != pin["hash"]:
        raise InputError(
            f'{path}: the backbone weights "{name}" have the hash {actual}, but the model was '
            f"trained on {pin['hash']}. Restore the original file, or train again."
        )
    return path
