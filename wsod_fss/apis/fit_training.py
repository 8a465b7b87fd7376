"""The training and prediction steps of `fit`."""

import io
import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.annotations.tags.builder import get_tag_key
from wsod_fss.apis.config import load_config
from wsod_fss.apis.fit_options import BACKBONES, FitOptions
from wsod_fss.apis.fit_recipe import (
    MINED_CONFIGS,
    PATCH_SIZE,
    choose_configs,
    choose_input_size,
    compute_typical_side,
)
from wsod_fss.apis.inferencers.detector import convert_to_detections
from wsod_fss.apis.training import build_dataset, train
from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.engine.hooks.instance_mining import select_balanced
from wsod_fss.evaluation.fit_review import FitReview
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.images.decoding import read_image_size
from wsod_fss.registry import HOOKS, MODELS
from wsod_fss.results import Detections
from wsod_fss.runtime.device import choose_device, choose_precision
from wsod_fss.runtime.parallel import parallel_map, track_progress
from wsod_fss.serialization.configs import convert_to_json
from wsod_fss.serialization.model_directory import METADATA_FILENAME
from wsod_fss.serialization.saved_model import SavedModel

# A small dataset still needs this many steps, as the box regressor trains from scratch.
MIN_ITERATIONS = 600
# With more steps for each class, the heads learn the mined boxes' errors over the annotated boxes.
MIXED_CLASS_ITERATIONS = 110
ANNOTATED_RATIO = 0.3
"""Annotated images are repeated until they are this fraction of an epoch."""
CHECKPOINT_INTERVAL = 200
NUM_PROBE_IMAGES = (80, 240)
PERTURBED_SCALE = 0.8


def train_and_review(
    table: TagTable,
    is_training: np.ndarray,
    held_out: np.ndarray,
    work_dir: Path,
    options: FitOptions,
    device: str | None,
) -> tuple[SavedModel, FitReview]:
    """Train on the images of the (images,) mask `is_training`, or resume doing so."""
    shapes = np.array([read_image_size(image.path) for image in table.images])
    run = FitRun(table, shapes, work_dir, options, device)
    rows = np.flatnonzero(is_training)
    measure_object_side = cache(partial(run.measure_object_side, rows=rows))
    size = options.input_size or choose_input_size(shapes[rows], measure_object_side)
    if not (table.boxes or options.init):
        run.configs = choose_configs(table.tags[rows], size, measure_object_side)
    note = f"Trained with {run.configs[options.sam]} at an input size of {size} px."
    run.table = replace(table, notes=[*table.notes, note])
    directory = work_dir / "model"
    if not (directory / METADATA_FILENAME).exists():
        run.train_model(size, rows)
    saved = SavedModel.open(directory)
    image_sizes = np.quantile(shapes[rows].max(axis=1), [0.5, 0.95])
    saved.metadata["image_sizes"] = image_sizes.round().astype(int).tolist()
    return saved, run.review_model(saved, size, held_out)


def repeat_rare_rows(rows: np.ndarray, tags: np.ndarray, is_annotated: np.ndarray) -> np.ndarray:
    """Return one epoch. If some `rows` are annotated, they and those of rare classes repeat."""
    annotated, tagged = rows[is_annotated[rows]], rows[~is_annotated[rows]]
    if not len(annotated):
        return rows
    is_present = tags[tagged] == PRESENT
    counts = is_present.sum(axis=0).clip(1)
    factors = (is_present * np.sqrt(counts.max() / counts)).max(axis=1, initial=1)
    tagged = tagged.repeat(factors.round().clip(max=4).astype(int))
    repeats = ANNOTATED_RATIO / (1 - ANNOTATED_RATIO) * len(tagged) / len(annotated)
    return np.r_[tagged, annotated.repeat(max(round(repeats), 1))]


class FitRun:
    """The steps of one call of `fit`. `rows` are indices of the images of `table`."""

    def __init__(
        self,
        table: TagTable,
        shapes: np.ndarray,
        work_dir: Path,
        options: FitOptions,
        device: str | None,
    ) -> None:
        self.table, self.shapes, self.work_dir, self.options = table, shapes, work_dir, options
        self.device_name, self.device = device, choose_device(device)
        self.precision = choose_precision(options.precision, self.device)
        self.configs = MINED_CONFIGS
        self.is_annotated = table.is_annotated

    def create_config(self, size: int, rows: np.ndarray) -> Config:
        """Return the recipe at the input `size`, with `rows` as its training and test sets."""
        options, backbone = self.options, BACKBONES[self.options.backbone]
        overrides: dict[str, Any] = {"model.num_classes": len(self.table.classes)}
        if options.backbone != "small":
            overrides["model.backbone"] = backbone
            overrides["model.pretrained"] = f"timm/{backbone['architecture']}.lvd142m"
        overrides |= {f"{x}_dataloader.dataset.pipeline.1.size": size for x in ("train", "test")}
        config = load_config(
            self.configs[options.sam],
            options=overrides | options.overrides,
            work_dir=self.work_dir,
            device=self.device_name,
            precision=options.precision,
            seed=options.seed,
            resume=True,
        )
        ann_file = self.work_dir / "tags.npz"
        self._write_annotations(ann_file, rows)
        for loader in (config.train_dataloader, config.test_dataloader):
            dataset = {"type": "TagArrayDataset", "ann_file": str(ann_file)}
            loader.dataset = dataset | {"pipeline": loader.dataset.pipeline}
        config.log_level = "ERROR"
        config.val_dataloader = config.val_cfg = config.val_evaluator = None
        config.default_hooks.progress = {"type": "wsod_fss.ProgressBarHook"}
        config.default_hooks.checkpoint.interval = CHECKPOINT_INTERVAL
        return config

    def _list_boxes(self, rows: np.ndarray) -> np.ndarray:
        """(N, 7): the position in `rows`, xyxy in pixels, the label, and whether it is ignored."""
        labels = {name: label for label, name in enumerate(self.table.classes)}
        boxes = [
            [position, *np.tile(self.shapes[row, ::-1], 2) * xyxy, labels.get(name, -1), is_ignored]
            for position, row in enumerate(rows)
            for name, xyxy, is_ignored in self.table.boxes.get(self.table.images[row], ())
        ]
        return np.reshape(boxes, (-1, 7))

    def _write_annotations(self, path: Path, rows: np.ndarray) -> None:
        np.savez(
            content := io.BytesIO(),
            paths=[str(self.table.images[row].path.absolute()) for row in rows],
            classes=self.table.classes,
            tags=self.table.tags[rows],
            is_annotated=self.is_annotated[rows],
            boxes=self._list_boxes(rows),
        )
        write_atomically(path, content.getvalue())

    def _build_model(self, config: Config) -> Any:
        with DefaultScope.overwrite_default_scope("wsod_fss"), torch.random.fork_rng([]):
            torch.manual_seed(self.options.seed)
            return MODELS.build({**config.model, "precision": self.precision}).to(self.device)

    def measure_object_side(self, size: int, rows: np.ndarray) -> float:
        """Return a typical object's side in patches: of the annotated boxes, or of mined ones."""
        boxes = self._list_boxes(rows)
        if len(boxes := boxes[boxes[:, 6] == 0]):
            scales = size / PATCH_SIZE / self.shapes[rows[boxes[:, 0].astype(int)]].max(axis=1)
            return compute_typical_side(boxes[:, 1:5] * scales[:, None], boxes[:, 5])
        count = np.clip(8 * len(self.table.classes), *NUM_PROBE_IMAGES)
        rows = rows[select_balanced(self.table.tags[rows], count)]
        config = self.create_config(size, rows)
        model, dataset = self._build_model(config), build_dataset(config, "train")
        FeatureCache(model, dataset).fill()
        hook = HOOKS.build(config.custom_hooks[0])
        hook.mine_instances(model, dataset)
        mined = [instances[instances.scores > 0.8].numpy() for instances in hook.instances.values()]
        return compute_typical_side(
            *(np.concatenate([x[key] for x in mined]) for key in ("bboxes", "labels"))
        )

    def train_model(self, size: int, rows: np.ndarray) -> None:
        """Train, and write the model to `work_dir / "model"`."""
        rows = repeat_rare_rows(rows, self.table.tags, self.is_annotated)
        config = self.create_config(size, rows)
        epochs = self.options.epochs or config.train_cfg.epochs
        iterations = math.ceil(epochs * len(rows) / config.train_dataloader.batch_size)
        if not self.options.epochs:
            iterations = max(iterations, MIN_ITERATIONS)
            if 0 < self.is_annotated[rows].sum() < len(rows) / 2:
                iterations = min(
                    iterations, MIXED_CLASS_ITERATIONS * max(len(self.table.classes), 2)
                )
        config.train_cfg.setdefault("max_iters", iterations)
        if self.options.init:
            self._continue_from(SavedModel.open(Path(self.options.init)), config)
        train(config)

    def _continue_from(self, init: SavedModel, config: Config) -> None:
        """Let `init` label the classes that it knows, and start from its weights if they fit."""
        keys = list(map(get_tag_key, init.metadata["classes"]))
        labels = [
            keys.index(key) if key in keys else -1 for key in map(get_tag_key, self.table.classes)
        ]
        config.custom_hooks[0].update(teacher=str(init.path), teacher_labels=labels)
        if not init.metadata["model"].get("assigner"):
            return  # An earlier recipe, whose heads differ.
        config.model = init.metadata["model"] | {"num_classes": len(labels)}
        weights, sources = self._build_model(config).cpu().state_dict(), torch.tensor(labels)
        for name, value in init.weights.items():
            if ".classifier." in name:
                weights[name][sources >= 0] = value[sources[sources >= 0]]
            else:
                weights[name] = value
        config.load_from = str(self.work_dir / "init")
        metadata = {"classes": self.table.classes, "model": convert_to_json(config.model)}
        metadata["score_thresholds"] = [0] * len(labels)
        replace(init, weights=weights).write(Path(config.load_from), **metadata)

    def review_model(self, saved: SavedModel, size: int, held_out: np.ndarray) -> FitReview:
        """Predict on every image, and again on flipped and rescaled copies of the `held_out`."""
        model = saved.build(self.device, self.precision)
        config = self.create_config(size, np.arange(len(held_out)))
        detections = self._predict_images(model, config, held_out, "Reviewing")
        rows, perturbed = np.flatnonzero(held_out & (self.table.tags == PRESENT).any(axis=1)), []
        if len(rows):
            config = self.create_config(size, rows)
            pipeline = config.test_dataloader.dataset.pipeline
            pipeline[1]["scale"] = PERTURBED_SCALE
            pipeline.insert(2, {"type": "RandomFlip", "prob": 1.0})
            perturbed = self._predict_images(model, config, np.zeros(len(rows), bool), "Flipping")
        for result in perturbed:
            result.boxes[:, ::2] = result.size[1] - result.boxes[:, 2::-2]
        tag_scores = np.stack([result.tag_scores for result in detections])
        by_row = dict(zip(rows.tolist(), perturbed, strict=True))
        return FitReview(self.table, held_out, tag_scores, detections, by_row)

    def _predict_images(
        self, model: Any, config: Config, keeps_maps: np.ndarray, title: str
    ) -> list[Detections]:
        dataset = build_dataset(config)
        cache = FeatureCache(model, dataset)

        def predict_image(index: int) -> Detections:
            with torch.no_grad(), model.autocast():
                (sample,) = model.predict(
                    **model.data_preprocessor(cache.collate([dataset[index]]))
                )
            result = convert_to_detections(sample, self.table.classes, np.zeros(model.num_classes))
            return result if keeps_maps[index] else replace(result, stage_maps={})

        with cache.skip_decoding():
            results = parallel_map(predict_image, range(len(dataset)))
            return list(track_progress(results, title, len(dataset)))
