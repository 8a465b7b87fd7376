"""Color transforms."""

import cv2
import numpy as np
from mmcv.transforms import BaseTransform

from wsod_fss.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RotateEpisodeHue(BaseTransform):
    """Rotates the hue of all images of an episode equally, so no color is always background."""

    def transform(self, results: dict) -> dict:
        """Shift `img` by an angle that `episode_seed` determines."""
        hsv = cv2.cvtColor(results["img"], cv2.COLOR_BGR2HSV_FULL)
        hsv[..., 0] += np.uint8(results["episode_seed"] % 256)
        return results | {"img": cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR_FULL)}


@TRANSFORMS.register_module()
class ReverseChannels(BaseTransform):
    """Converts between BGR and RGB. Put one before and one after steps that expect RGB."""

    def transform(self, results: dict) -> dict:
        """Reverse the channels of `img`."""
        return results | {"img": np.ascontiguousarray(results["img"][..., ::-1])}
