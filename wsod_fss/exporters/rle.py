"""COCO's run-length encoding, at a cost that follows a mask's extent and not the image's area."""

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from wsod_fss.annotations.readers.geometry import MaskPatch, Size


def encode_patch(patch: MaskPatch, size: Size) -> str:
    """Return the compressed `counts` of an (H, W) mask that is empty outside `patch`."""
    height, width = size
    columns, rows = np.nonzero(np.diff(patch.pixels.T, prepend=False, append=False))
    edges = (columns + patch.slices[1].start) * height + rows + patch.slices[0].start
    # An edge that occurs twice lies inside a run that continues in the next column.
    edges, use_counts = np.unique(edges, return_counts=True)
    edges = edges[(use_counts == 1) & (edges < height * width)]
    counts = np.diff(edges, prepend=0, append=height * width).tolist()
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return rle["counts"].decode()


def decode_patch(counts: str, size: Size) -> MaskPatch:
    """Decode compressed `counts` to the mask's extent. Raises `ValueError` if they are invalid."""
    height, width = size
    run_lengths = _decompress_counts(counts)
    if run_lengths.sum() != height * width or run_lengths.min() < 0:
        raise ValueError(f"the RLE counts do not cover {width} x {height} px")
    starts, lengths = run_lengths.cumsum()[:-1:2], run_lengths[1::2]
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if not len(starts):
        return MaskPatch((slice(0, 0), slice(0, 0)), np.zeros((0, 0), bool))
    columns, rows = np.divmod(starts, height)
    left, right = int(columns[0]), int(starts[-1] + lengths[-1] - 1) // height + 1
    top, bottom = int(rows.min()), int((rows + lengths).max())
    if bottom > height:  # A run continues in the next column.
        top, bottom = 0, height
    starts = (columns - left) * (bottom - top) + rows - top
    edges = np.column_stack([starts, starts + lengths]).ravel()
    run_lengths = np.diff(edges, prepend=0, append=(right - left) * (bottom - top))
    pixels = np.repeat((np.arange(len(run_lengths)) % 2).astype(np.uint8), run_lengths)
    # Runs are column-major; OpenCV transposes several times faster than NumPy.
    pixels = cv2.transpose(pixels.reshape(right - left, bottom - top))
    return MaskPatch((slice(top, bottom), slice(left, right)), pixels.view(bool))


def _decompress_counts(text: str) -> np.ndarray:
    """Return the run lengths, which pycocotools exposes only as a full-size mask.

    A number is signed, with 5 bits per character, least significant first, and a continuation
    bit. From the fourth on, it is the difference from the run two before it.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes[-1] & 32:
        raise ValueError("the RLE counts are truncated")
    ends = np.flatnonzero(codes & 32 == 0) + 1
    digit_counts = np.diff(ends, prepend=0)
    starts = ends - digit_counts
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, digit_counts))
    values = np.add.reduceat((codes & 31) << shifts, starts)
    values -= (codes[ends - 1] >> 4 & 1) << 5 * digit_counts
    values[1::2], values[2::2] = values[1::2].cumsum(), values[2::2].cumsum()
    return values
