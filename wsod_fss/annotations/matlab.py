"""Loading of MATLAB files."""

import io
from pathlib import Path

import numpy as np

from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_bytes


def load_mat_file(path: Path) -> dict[str, np.ndarray]:
    """Return the variables of a .mat file of version 7 or lower."""
    from scipy.io import loadmat

    content = read_bytes(path)
    try:
        return loadmat(io.BytesIO(content))
    except Exception as error:  # SciPy raises many exception types for a corrupt file.
        raise InputError(
            f"{path}: not a readable MATLAB file ({error}). Download it again or save it with -v7."
        ) from None
