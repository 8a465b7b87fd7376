"""Label maps as palette PNG files, with the VOC palette."""

import io

import numpy as np
from PIL import Image

from wsod_fss.annotations.voc import get_voc_palette


def encode_palette_png(label_map: np.ndarray) -> bytes:
    """Encode an (H, W) uint8 label map; pixel values are palette indices."""
    image = Image.fromarray(label_map)
    image.putpalette(np.asarray(get_voc_palette(), np.uint8).tobytes())
    file = io.BytesIO()
    # On masks, higher compression levels are several times slower and save a few kilobytes.
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
