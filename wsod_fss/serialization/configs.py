"""Configs as plain JSON values."""

from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any


def convert_to_json(config: Any, omitted_keys: Collection[str] = ()) -> Any:
    """Copy a config as dicts, lists and scalars, without `omitted_keys` at any depth."""
    if isinstance(config, dict):
        items = ((key, value) for key, value in config.items() if key not in omitted_keys)
        return {key: convert_to_json(value, omitted_keys) for key, value in items}
    if isinstance(config, list | tuple | range):
        return [convert_to_json(value, omitted_keys) for value in config]
    if isinstance(config, PurePath):
        return str(config)
    return config.__name__ if isinstance(config, type) else config


def restore_tuples(config: Any) -> Any:
    """Copy a JSON config with its lists of numbers as tuples, which upstream transforms require."""
    if isinstance(config, dict):  # Only RandomFlip's `prob` must be a list.
        return {k: v if k == "prob" else restore_tuples(v) for k, v in config.items()}
    if not isinstance(config, list):
        return config
    is_numeric = config and all(isinstance(value, int | float) for value in config)
    return tuple(config) if is_numeric else list(map(restore_tuples, config))


def iterate_dicts(config: Any) -> Iterator[dict]:
    """Yield every dict in a config, outermost first. The caller may modify each."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    for value in config if isinstance(config, list | tuple) else ():
        yield from iterate_dicts(value)


def normalize_config(config: Any, omitted_keys: Collection[str] = ()) -> Any:
    """`convert_to_json` without this package's scope prefix, so that equal settings compare so."""
    plain = convert_to_json(config, omitted_keys)
    for node in iterate_dicts(plain):
        if isinstance(node.get("type"), str):
            node["type"] = node["type"].removeprefix("wsod_fss.")
    return plain


def list_differences(first: Any, second: Any, path: str = "") -> list[str]:
    """Return the dotted keys at which two JSON values differ."""
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [] if first == second else [path.lstrip(".")]
    keys = {**first, **second}
    return [d for k in keys for d in list_differences(first.get(k), second.get(k), f"{path}.{k}")]
