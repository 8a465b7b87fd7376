"""The structures that every kind of support mask is parsed into."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from wsod_fss.annotations.readers.geometry import Size
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import transpose_image

Color = tuple[int, ...]

# Rounding in image editors and resizing scripts changes a side by up to this many pixels.
SIZE_TOLERANCE = 2


@dataclass(frozen=True)
class MaskClass:
    """One class of one mask, with the name, pixel value and RGB color that identify it, if any."""

    name: str | None = None
    value: int | None = None
    color: Color | None = None
    is_box: bool = False


@dataclass(frozen=True)
class ParsedMask:
    """`labels` is (H, W) uint8: 0 is background, k is `classes[k - 1]` and 255 is ignored."""

    labels: np.ndarray
    classes: list[MaskClass]
    # An explicit ignore region makes a mask a label map, even if it has one class.
    has_ignore_region: bool = False

    @property
    def is_binary(self) -> bool:
        """Whether the mask only separates foreground from background."""
        return len(self.classes) == 1 and not self.has_ignore_region


@dataclass(frozen=True)
class SupportImage:
    """An upright (H, W, 3) support image, its path if any, and the EXIF orientation applied."""

    pixels: np.ndarray
    path: str | None
    orientation: int

    @property
    def size(self) -> Size:
        """The upright (H, W)."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def is_transposed(self) -> bool:
        """Whether the file stores the image with height and width swapped."""
        return self.orientation >= 5

    def match_size(self, mask_size: tuple[int, ...], location: str) -> Size:
        """Return the upright or stored (H, W), whichever equals `mask_size` within tolerance."""
        candidates = [self.size, self.size[::-1]] if self.is_transposed else [self.size]
        errors = np.abs(np.subtract(candidates, mask_size)).max(axis=1)
        if errors.min() > SIZE_TOLERANCE:
            raise InputError(
                f"{location}: the mask size is {mask_size[1]} x {mask_size[0]} px, but "
                f"{self.path or 'the image'} is {self.size[1]} x {self.size[0]} px. "
                "Annotate that image, upright and at full size."
            )
        return candidates[errors.argmin()]

    def align_mask(self, mask: np.ndarray, location: str) -> np.ndarray:
        """Resize an (H, W) or (H, W, C) uint8 mask to the image, and transpose it to upright."""
        size = self.match_size(mask.shape[:2], location)
        if mask.shape[:2] == self.size:
            return mask
        image = Image.fromarray(mask).resize(size[::-1], Image.Resampling.NEAREST)
        return np.array(image if size == self.size else transpose_image(image, self.orientation))
