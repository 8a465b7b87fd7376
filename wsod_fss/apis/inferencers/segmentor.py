"""Segmenting images from a few annotated examples."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.annotations.masks.supports import SupportSet, SupportShot, read_supports
from wsod_fss.apis.backbone_names import check_backbone_name
from wsod_fss.apis.config import explain_config_errors
from wsod_fss.apis.inferencers.base import BaseInferencer
from wsod_fss.apis.inferencers.instance_splitting import InstanceSplitter
from wsod_fss.apis.inferencers.segmentation_tiles import TilingRule
from wsod_fss.datasets.pipelines import build_pipeline, get_support_pipeline
from wsod_fss.datasets.transforms.formatting import pack_image
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import MIN_SIDE, ImageLike, read_image, read_reduced_image
from wsod_fss.images.discovery import find_images
from wsod_fss.images.tiling import Tile, blend_tiles, parse_tile_size, plan_tiles
from wsod_fss.models.adaptation.views import measure_object_size
from wsod_fss.models.backbones.feature_memory import FeatureMemory
from wsod_fss.models.segmentors.box_support import convert_box_to_mask
from wsod_fss.models.segmentors.structures import Shot, SupportClass, SupportSource
from wsod_fss.results import Segmentation
from wsod_fss.runtime.parallel import group_indices, split_batches
from wsod_fss.serialization.model_directory import BUNDLED_MODELS
from wsod_fss.structures import crop_image

FEATURE_MEMORY_SIZE = 128
MAX_NEGATIVES = 50
MAX_MAP_CELLS = 1 << 27
"""The size of a tiled image's score maps, 512 MB. One class gets at most a third."""
TILE_OVERLAP_RATIO = 0.125
UNTILED_SIZE = 1 << 30


def _select_model(model: str | os.PathLike | None, backbone: str | None) -> str | os.PathLike:
    check_backbone_name(backbone)
    if model and backbone:
        raise InputError(f"--model {model} has its own backbone. Leave out --backbone.")
    small = BUNDLED_MODELS["segmenter"]
    return model or (
        small if backbone in (None, "small") else small.with_name(f"segmenter_{backbone}")
    )


class FewShotSegInferencer(BaseInferencer[Segmentation]):
    """After `set_support`, calling it with images returns their `Segmentation`s.

    Args:
        model: a model directory or checkpoint; by default the bundled one.
        backbone: which bundled model: DINOv2's "small" (the default), "base" or "large".
        instances: also separate touching objects, into each result's `instances`.
        tile_size: segment in tiles of this many px, or "off". With "auto", a model that adapts to
            its support decides from the support object's size, and any other does not tile.
        refine: adapt to each image by online refinement.
        sam: refine the masks with SAM 2.
        fast: run at three quarters of the input size, without the second pass.
        cache_features: keep the features of the last 128 images or tiles in memory, up to 2.2 GB,
            so that segmenting them again with another support is fast.
        batch_size: images per backbone call; by default 1 per CPU core, or 16 on a GPU.
        custom_imports: modules that register the model's custom types.

    Attributes:
        self_check: for each class, the IoU from 0 to 1 on held-out views of its support. It is
            empty if the model does not adapt to its support.
    """

    task = "segmentation"

    def __init__(
        self,
        model: str | os.PathLike | None = None,
        *,
        backbone: str | None = None,
        instances: bool = False,
        tile_size: int | str = "auto",
        device: str | None = None,
        precision: str = "auto",
        refine: bool = False,
        sam: bool = False,
        fast: bool = False,
        cache_features: bool = False,
        batch_size: int | None = None,
        custom_imports: Sequence[str] = (),
    ) -> None:
        self.tile_size, self.tiling_rule = parse_tile_size(tile_size), TilingRule()
        self.instance_splitter = InstanceSplitter() if instances else None
        overrides: dict[str, Any] = {"mask_refiner": {"type": "SAMMaskRefiner"}} if sam else {}
        overrides |= {"test_cfg": {"refine": True}} if refine else {}
        overrides |= {"zoom": None} if fast else {}
        overrides |= {"feature_memory_size": FEATURE_MEMORY_SIZE} if cache_features else {}
        model = _select_model(model, backbone)
        super().__init__(model, device, precision, fast, batch_size, custom_imports, **overrides)
        self.identity |= {"refine": refine, "sam": sam}
        self.identity |= {"instances": True} if instances else {}
        self.identity |= {} if self.tile_size == "auto" else {"tile size": self.tile_size}
        with explain_config_errors("model.json"):
            self.support_pipeline = build_pipeline(
                get_support_pipeline(self.metadata["preprocessing"])
            )
        self.names: list[str] = []
        self.support: SupportSet | None = None
        self.self_check: dict[str, float] = {}
        self._classes: list[SupportClass] = []
        self._object_sizes: list[float] = []

    def set_support(
        self, support: Sequence[tuple] | SupportSet, negative: Sequence[ImageLike] | ImageLike = ()
    ) -> None:
        """Encode the examples once, and adapt to them.

        Args:
            support: each item is (image, mask) or (image, mask, name).
            negative: images, or directories of images, that show none of the classes.
        """
        if not isinstance(support, SupportSet):
            support = read_supports(support)
        negatives, digest = self._list_negatives(negative), hashlib.sha256()
        classes, object_sizes = [], []
        memory = FeatureMemory(FEATURE_MEMORY_SIZE) if len(support.names) > 1 else None
        for image in negatives:
            digest.update(read_image(image).data)
        with torch.no_grad(), self.model.autocast():
            for label, name in enumerate(support.names, 1):
                examples = [shot for shot in support.shots if (shot.labels == label).any()]
                pairs = [self._create_shot(example, label, name, digest) for example in examples]
                shots, sources = zip(*pairs, strict=True)
                classes.append(self._encode_class(shots, sources, negatives, memory))
                object_sizes.append(measure_object_size([source.mask for source in sources]))
        self.names, self.support = list(support.names), support
        self._classes, self._object_sizes = classes, object_sizes
        self.self_check = {
            name: item.adaptation.self_check
            for name, item in zip(self.names, classes, strict=True)
            if item.adaptation
        }
        self.identity["support"] = digest.hexdigest()[:24]

    def _list_negatives(self, negative: Any) -> list[ImageLike]:
        images = []
        for item in negative if isinstance(negative, list | tuple) else [negative]:
            is_directory = isinstance(item, str | os.PathLike) and Path(item).is_dir()
            images += [image.path for image in find_images([item])] if is_directory else [item]
        if images and not self.model.adapter:
            raise InputError(
                "--negative needs a model with model.adapter, such as the bundled one."
            )
        if len(images) > MAX_NEGATIVES:
            raise InputError(
                f"There are {len(images)} negative images; the limit is {MAX_NEGATIVES}. Keep "
                "those that look most like the classes."
            )
        return images

    def _encode_class(
        self,
        shots: Sequence[Shot],
        sources: Sequence[SupportSource],
        negatives: list[ImageLike],
        memory: FeatureMemory | None,
    ) -> SupportClass:
        if not self.model.adapter:
            return self.model.encode_shots(shots)
        blank = np.zeros((MIN_SIDE, MIN_SIDE, 3), np.uint8)
        packed = self.pipeline(self._create_results(blank, (MIN_SIDE, MIN_SIDE)))
        tile_size = {"auto": None, "off": UNTILED_SIZE}.get(str(self.tile_size), self.tile_size)
        shape = packed["data_samples"].img_shape
        images = (cv2.cvtColor(read_image(image), cv2.COLOR_RGB2BGR) for image in negatives)
        return self.model.adapter(self.model, shots, sources, shape, images, tile_size, memory)

    def _create_shot(
        self, example: SupportShot, label: int, name: str, digest: Any
    ) -> tuple[Shot, SupportSource]:
        labels = example.labels
        full_mask = np.where(labels == IGNORE_INDEX, labels, labels == label)
        results = self._create_results(example.image, full_mask.shape)
        results = self.support_pipeline(
            results | {"gt_seg_map": full_mask, "seg_fields": ["gt_seg_map"]}
        )
        image, mask = pack_image(results), np.ascontiguousarray(results["gt_seg_map"])
        if not (mask == 1).any():
            raise InputError(
                f'The mask of "{name}" vanishes at {mask.shape[1]} x {mask.shape[0]} px. '
                "Annotate the object more fully, or crop the image around it."
            )
        is_box = label in example.box_labels
        contents = [example.image, full_mask] if self.model.adapter else [image.numpy(), mask]
        for content in (repr((label, is_box)).encode(), *(x.tobytes() for x in contents)):
            digest.update(content)
        features = self.model.extract_feat(self.model.data_preprocessor.stack_images([image]))
        shot = Shot(features, torch.from_numpy(mask)[None, None].to(self.device))
        if is_box:
            shot = convert_box_to_mask(self.model, shot)
        if is_box and self.model.adapter:
            refined = cv2.warpPerspective(
                shot.mask[0, 0].cpu().numpy(),
                results["homography_matrix"],
                full_mask.shape[::-1],
                flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
            )
            if (refined[full_mask == 1] == 1).any():
                full_mask[(full_mask == 1) & (refined != 1)] = 0
        return shot, SupportSource(example.image[..., ::-1], full_mask, is_box)

    def __call__(self, images: Any) -> Any:
        if not self._classes:
            raise InputError("There is no support yet. Call set_support([(image, mask)]) first.")
        return super().__call__(images)

    def _predict_batch(self, inputs: Any, data_samples: list) -> list[Segmentation]:
        outputs = self._segment_batch(inputs, data_samples, self._classes)
        return [
            Segmentation(self.names, sample.ori_shape, presence, scores, sample.source)
            for sample, (scores, presence) in zip(data_samples, outputs, strict=True)
        ]

    def _segment_batch(
        self, inputs: Any, data_samples: list, classes: list[SupportClass], with_zoom: bool = True
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        query = self.model.extract_feat(inputs["query"])
        outputs = self.model.segment(query, data_samples, [classes] * len(data_samples), with_zoom)
        return [(scores.cpu().numpy(), presence.cpu().numpy()) for scores, presence in outputs]

    def _postprocess(self, result: Segmentation) -> Segmentation:
        sides = [self._select_tile_size(result, label) for label in range(len(self.names))]
        if any(sides):
            result = self._segment_tiles(result, sides)
        if self.instance_splitter:
            shifts = [x.adaptation.recentering.shift if x.adaptation else 0 for x in self._classes]
            result.instances = self.instance_splitter(result, self._object_sizes, shifts)
        return result

    def _select_tile_size(self, result: Segmentation, label: int) -> int | None:
        if isinstance(self.tile_size, int):
            return self.tile_size if self.tile_size < max(result.size) else None
        if self.tile_size == "off" or not self.model.adapter:
            return None
        return self.tiling_rule.select_tile_size(
            self.model.adapter.views,
            self._classes[label].adaptation,
            result.size,
            result.score_maps[label],
        )

    def _segment_tiles(self, whole: Segmentation, sides: list[int | None]) -> Segmentation:
        """Segment the classes that have a tile size again. Sizes within an octave share tiles."""
        smallest = min(filter(None, sides))
        maps, presence = list(whole.score_maps), whole.presence.copy()
        max_cells = MAX_MAP_CELLS / max(len(maps), 3)
        for labels in group_indices(side and (side // smallest).bit_length() for side in sides):
            if side := min(sides[label] or 0 for label in labels):
                tiles = plan_tiles(whole.size, side, int(TILE_OVERLAP_RATIO * side))
                presence[labels] = 0
                tile_maps = self._stream_tiles(whole, tiles, labels, presence)
                scores = blend_tiles(tiles, tile_maps, max_cells)
                for label, score_map in zip(labels, scores, strict=True):
                    maps[label] = score_map
        shape = max((item.shape for item in maps), key=np.prod)
        score_maps = np.stack([cv2.resize(item, shape[::-1]) for item in maps])
        return replace(whole, presence=presence, score_maps=score_maps)

    def _stream_tiles(
        self, whole: Segmentation, tiles: list[Tile], labels: list[int], presence: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield each tile's score maps of `labels`, and raise their `presence` to the tile's."""
        assert whole.source is not None
        long_side = max(whole.size) * self.max_input_size // max(tiles[0])
        rgb, classes = (
            read_reduced_image(whole.source, long_side)[0],
            [self._classes[k] for k in labels],
        )

        def segment(batch: list[Tile]) -> list[tuple[np.ndarray, np.ndarray]]:
            crops = [
                crop_image(rgb, tuple(np.divide(tile, whole.size[::-1] * 2))) for tile in batch
            ]
            inputs = self._pack_tiles(crops)
            with torch.no_grad(), self.model.autocast():
                return self._segment_batch(**inputs, classes=classes, with_zoom=False)

        for outputs in self._map_batches(segment, split_batches(tiles, self.batch_size)):
            for scores, tile_presence in outputs:
                presence[labels] = np.maximum(presence[labels], tile_presence)
                yield scores
