"""Overlays on (H, W, 3) uint8 RGB arrays. No function modifies its input."""

import colorsys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SKIPPED_VALUES = (0, 255)
"""The background and the ignore index of a label map."""


def get_class_color(label: int) -> tuple[int, int, int]:
    """Return the RGB color of a 0-based class. Consecutive classes differ strongly in hue."""
    hue = (0.13 + label * 0.381966) % 1
    saturation, value = ((0.75, 1), (0.4, 1), (0.85, 0.75))[label // 7 % 3]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(red * 255), round(green * 255), round(blue * 255)


@cache
def get_caption_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load Matplotlib's DejaVu Sans, which has more glyphs than Pillow's or OpenCV's font."""
    spec = find_spec("matplotlib")  # Not imported: that takes half a second.
    if spec and spec.origin:
        path = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
        if path.is_file():
            return ImageFont.truetype(path, size)
    return ImageFont.load_default(size)


def downscale_image(rgb: np.ndarray, long_side: int) -> np.ndarray:
    """Resize to at most `long_side` px per side, keeping the aspect ratio."""
    scale = long_side / max(rgb.shape[:2])
    if scale >= 1:
        return rgb
    size = [max(1, round(side * scale)) for side in rgb.shape[1::-1]]
    # Area averaging is slow at non-integer ratios, and needed only where bilinear skips pixels.
    return cv2.resize(rgb, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def draw_heatmap(rgb: np.ndarray, score_map: np.ndarray) -> np.ndarray:
    """Blend in an (h, w) map of any size, colored from blue (0) to red (1)."""
    score_map = downscale_image(np.asarray(score_map, np.float32), 2 * max(rgb.shape[:2]))
    levels = (np.nan_to_num(score_map).clip(0, 1) * 255).astype(np.uint8)
    heatmap = cv2.applyColorMap(cv2.resize(levels, rgb.shape[1::-1]), cv2.COLORMAP_TURBO)
    return cv2.addWeighted(rgb, 0.45, cv2.cvtColor(heatmap, cv2.COLOR_BGR2RGB), 0.55, 0)


def draw_mask(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fill and outline class k - 1 where the (h, w) label map is k, except for 0 and 255."""
    labels = cv2.resize(
        np.asarray(labels, np.uint8), rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )
    overlay = rgb.copy()
    for value in np.setdiff1d(labels, _SKIPPED_VALUES).tolist():
        class_mask, color = labels == value, get_class_color(value - 1)
        overlay[class_mask] = (rgb[class_mask] + np.array(color)) // 2
        contours, _ = cv2.findContours(
            class_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
        )
        cv2.drawContours(overlay, contours, -1, color, max(1, max(labels.shape) // 400))
    return overlay


def draw_boxes(
    rgb: np.ndarray, boxes: np.ndarray, captions: Sequence[str], labels: Sequence[int] | np.ndarray
) -> np.ndarray:
    """Draw (N, 4) xyxy boxes, in pixels, in the colors of their 0-based labels; first on top."""
    image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(image)
    line_width = max(2, max(image.size) // 250)
    font = get_caption_font(max(11, max(image.size) // 28))
    for box, caption, label in reversed(list(zip(boxes, captions, labels, strict=True))):
        x1, y1, x2, y2 = (round(float(value)) for value in box)
        color = get_class_color(int(label))
        draw.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=color, width=line_width)
        if caption:
            *_, width, height = draw.textbbox((2, 1), caption, font)
            left, top = max(0, min(x1, image.width - width - 2)), max(0, y1 - height - 2)
            draw.rectangle((left, top, left + width + 2, top + height + 2), fill=color)
            draw.text((left + 2, top + 1), caption, "black", font)
    return np.array(image)


def encode_jpeg(rgb: np.ndarray, quality: int = 80) -> bytes:
    """Encode as JPEG, with `quality` from 0 to 100."""
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
