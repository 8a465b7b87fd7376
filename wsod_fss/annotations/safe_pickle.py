"""Loading pickles of NumPy arrays without running code from them."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_bytes


class InstanceDataFields:
    """Stores the fields of an MMEngine `InstanceData` as plain attributes."""


def load_arrays(path: Path) -> Any:
    """Unpickle containers, numbers, strings and NumPy arrays; anything else is an InputError."""
    content = read_bytes(path)
    try:
        # Python 2 stored array data as str, which only latin1 decodes losslessly.
        return _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    except Exception as error:  # A corrupt pickle can raise any exception type.
        raise InputError(
            f"{path}: not a pickle of NumPy arrays ({' '.join(str(error).split())}). "
            "Download it again, or save it with plain lists, dicts and arrays."
        ) from None


def _create_array(
    data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any, axes: Any = None
) -> np.ndarray:
    flat = np.frombuffer(data, dtype)
    if axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _create_scalar(dtype: np.dtype, data: bytes | str) -> Any:
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)[0]


# NumPy's own constructors are not exposed: they can build object arrays from raw memory.
_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": None,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": _create_scalar,
    "numpy.core.numeric._frombuffer": _create_array,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "mmengine.structures.instance_data.InstanceData": InstanceDataFields,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]
