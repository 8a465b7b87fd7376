"""What the two inferencers share: opening a model, loading images, batching and streaming."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from PIL import Image

from wsod_fss import __version__
from wsod_fss.apis.config import explain_config_errors, import_custom_modules
from wsod_fss.datasets.pipelines import build_pipeline, has_type
from wsod_fss.errors import InputError
from wsod_fss.fileio.hashing import hash_file_cached, hash_json
from wsod_fss.images.decoding import ImageLike, read_image, read_image_size
from wsod_fss.images.discovery import find_images
from wsod_fss.runtime.device import choose_device, choose_precision, get_default_batch_size
from wsod_fss.runtime.memory import reuse_freed_memory
from wsod_fss.runtime.parallel import group_indices, parallel_map, split_batches
from wsod_fss.serialization.checkpoints import SkipDefaultInit
from wsod_fss.serialization.model_directory import WEIGHTS_FILENAME
from wsod_fss.serialization.saved_model import SavedModel

Result = TypeVar("Result")
FAST_SCALE = 0.75
COMMANDS = {"segmentation": "segment", "detection": "detect"}


class BaseInferencer(Generic[Result]):
    """Runs a saved model. `overrides` replace arguments of the model's config."""

    task: str

    def __init__(
        self,
        model: str | os.PathLike,
        device: str | None,
        precision: str,
        fast: bool,
        batch_size: int | None,
        custom_imports: Sequence[str],
        **overrides: Any,
    ) -> None:
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise InputError(f"batch_size is {batch_size!r}. Give an integer of at least 1.")
        import_custom_modules(custom_imports)
        saved = SavedModel.open(Path(model))
        self.metadata = saved.metadata
        if self.metadata["task"] != self.task:
            command = COMMANDS.get(self.metadata["task"], "mmdet")
            raise InputError(f"{model} is not a {self.task} model. Use it with `{command}`.")
        self.device = choose_device(device)
        self.batch_size = batch_size or get_default_batch_size(self.device)
        precision = choose_precision(precision, self.device)
        reuse_freed_memory()
        with SkipDefaultInit():
            self.model = saved.build(self.device, precision, **overrides)
        with explain_config_errors("model.json"):
            self.pipeline = build_pipeline(self._adapt_pipeline(fast))
        weights = hash_file_cached(
            saved.path / WEIGHTS_FILENAME if saved.path.is_dir() else saved.path
        )
        self.identity: dict[str, Any] = {
            "model": hash_json([weights, self.metadata]),
            "precision": precision,
            "fast": fast,
            "version": __version__,
        }
        """JSON that changes whenever the results would."""

    def _adapt_pipeline(self, fast: bool) -> list[dict]:
        steps = [dict(step) for step in self.metadata["preprocessing"]["pipeline"]]
        resizes = [step for step in steps if has_type(step, "ResizeToMultiple")]
        if fast and not resizes:
            raise InputError("--fast needs a model whose pipeline has ResizeToMultiple.")
        self.max_input_size = max((int(np.max(step["size"])) for step in resizes), default=1024)
        for step in resizes:
            if fast:
                step.update(scale=FAST_SCALE, scale_divisor=self.model.backbone.size_divisor)
            if self.task == "segmentation":
                step["source_size"] = self.model.get_source_size(int(np.max(step["size"])))
        return steps

    def __call__(self, images: Any) -> Any:
        """Return one image's result, or a lazy iterator of results for a directory or a list.

        An image is a path, a PIL image or an (H, W, 3) RGB array.
        """
        is_path = isinstance(images, str | os.PathLike)
        if is_path and Path(images).is_dir():
            images = [image.path for image in find_images([images])]
        elif is_path or isinstance(images, np.ndarray | Image.Image):
            return _raise_if_error(self._complete(self._predict_loaded([self._load(images)])[0]))
        elif not isinstance(images, Iterable):
            raise InputError(
                f"{images!r} is not an image. Give a path, a PIL image or an RGB array."
            )
        return map(_raise_if_error, self.stream(images))

    def stream(self, images: Iterable[ImageLike]) -> Iterator[Result | InputError]:
        """Yield results in order, a few images ahead. An unreadable image yields its error."""
        if self.device.type != "cpu":
            batches = split_batches(parallel_map(self._load, images), self.batch_size)
            return map(self._complete, chain.from_iterable(map(self._predict_loaded, batches)))

        def predict(batch: list[ImageLike]) -> list:
            return self._predict_loaded(list(map(self._load, batch)))

        results = self._map_batches(predict, split_batches(images, self.batch_size))
        return map(self._complete, chain.from_iterable(results))

    def _map_batches(self, predict: Callable[[list], list], batches: Iterable) -> Iterator[list]:
        # Refinement updates the weights temporarily, so it cannot run in several threads.
        is_serial = self.device.type != "cpu" or getattr(self.model, "with_refinement", False)
        return map(predict, batches) if is_serial else parallel_map(predict, batches)

    def _complete(self, result: Result | InputError) -> Result | InputError:
        try:
            return result if isinstance(result, InputError) else self._postprocess(result)
        except InputError as error:
            return error

    def _postprocess(self, result: Result) -> Result:
        """Runs on one image at a time, so it may hold that image at full resolution."""
        return result

    def _load(self, image: ImageLike) -> dict | InputError:
        try:
            source = Path(image) if isinstance(image, str | os.PathLike) else read_image(image)
            shape = read_image_size(source) if isinstance(source, Path) else source.shape[:2]
            packed = self.pipeline(self._create_results(source, shape))
        except InputError as error:
            return error
        packed["data_samples"].source = source
        return packed

    def _pack_tiles(self, crops: Sequence[np.ndarray]) -> dict:
        """Return the preprocessed batch of (H, W, 3) RGB crops of one shape."""
        packed = [self.pipeline(self._create_results(crop, crop.shape[:2])) for crop in crops]
        return self.model.data_preprocessor(pseudo_collate(packed))

    def _create_results(self, source: Path | np.ndarray, shape: tuple[int, int]) -> dict:
        return {"source": source, "ori_shape": shape}

    def _predict_loaded(self, items: list) -> list:
        results = list(items)
        valid = [index for index, item in enumerate(items) if not isinstance(item, InputError)]
        for group in group_indices(items[index]["data_samples"].img_shape for index in valid):
            indices = [valid[position] for position in group]
            batch = self.model.data_preprocessor(pseudo_collate([items[i] for i in indices]))
            with torch.no_grad(), self.model.autocast():
                for index, result in zip(indices, self._predict_batch(**batch), strict=True):
                    results[index] = result
        return results

    def _predict_batch(self, inputs: Any, data_samples: list) -> list[Result]:
        raise NotImplementedError


def _raise_if_error(result: Any) -> Any:
    if isinstance(result, InputError):
        raise result
    return result
