"""Sources of proposals. Each gives (N, 4) float32 xyxy, normalized by the image's size."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsod_fss.annotations.proposal_files import read_proposals
from wsod_fss.images.decoding import read_image_size
from wsod_fss.registry import TASK_UTILS


class ProposalSource(ABC):
    """Calling it with an image's path returns (N, 4) xyxy boxes, normalized to [0, 1]."""

    @abstractmethod
    def prepare(self, images: Sequence[Path]) -> None:
        """Do all the slow work for these images."""

    @abstractmethod
    def __call__(self, image: Path) -> np.ndarray: ...


@TASK_UTILS.register_module()
class ProposalFile(ProposalSource):
    """Precomputed proposals; docs/inputs.md lists the formats and their `layout` names."""

    def __init__(self, path: str, layout: str | None = None, max_boxes: int = 2000) -> None:
        self.path, self.layout, self.max_boxes = Path(path), layout, max_boxes

    def prepare(self, images: Sequence[Path]) -> None:
        """Read the file, and check its boxes against each image's size."""
        sizes = [read_image_size(image) for image in images]
        proposals = read_proposals(self.path, [image.stem for image in images], sizes, self.layout)
        self.boxes = {
            image: boxes[: self.max_boxes] / np.array(size[::-1] * 2, np.float32)
            for image, boxes, size in zip(images, proposals, sizes, strict=True)
        }

    def __call__(self, image: Path) -> np.ndarray:
        return self.boxes[image]
