"""Drawing test samples as rows of titled RGB panels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.visualization import Visualizer
from mmseg.structures import SegDataSample

from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.images.decoding import read_image
from wsod_fss.images.drawing import draw_boxes, draw_heatmap, draw_mask, encode_jpeg
from wsod_fss.registry import VISUALIZERS
from wsod_fss.results import compute_label_map
from wsod_fss.visualization.figures import create_image_grid

Panels = dict[str, np.ndarray]


def _draw_episode(image: np.ndarray, sample: Any) -> Panels:
    panels = {}
    if support := sample.get("transformed_supports", [None])[0]:
        rgb = support.load()[..., ::-1].copy()
        panels["support"] = draw_mask(rgb, sample.support_masks[0].numpy())
    for title, key in [("ground truth", "gt_sem_seg"), ("prediction", "pred_sem_seg")]:
        panels[title] = draw_mask(image, sample.get(key).data[0].numpy())
    return panels


def _draw_detections(
    image: np.ndarray, sample: Any, classes: Sequence[str], score_threshold: float | None
) -> Panels:
    maps = {name: value.numpy() for name, value in sample.get("pred_class_maps", {}).items()}
    panels = {}
    if "location" in maps:
        panels["activation map"] = draw_heatmap(image, maps["location"].max(axis=0))
    if "segmentation" in maps:
        panels["mask"] = draw_mask(image, compute_label_map(maps["segmentation"], image.shape[:2]))
    instances = sample.pred_instances.cpu().numpy()
    if score_threshold is None:
        score_threshold = 0.5 * instances.scores.max(initial=0)
    kept = instances[instances.scores >= score_threshold]
    captions = [f"{classes[k]} {s:.2f}" for k, s in zip(kept.labels, kept.scores, strict=True)]
    return panels | {"boxes": draw_boxes(image, kept.bboxes, captions, kept.labels)}


def draw_panels(
    sample: Any,
    classes: Sequence[str] = (),
    image: np.ndarray | None = None,
    score_threshold: float | None = None,
) -> Panels:
    """Draw a sample's predictions on `image`, by default its own file.

    Without `score_threshold`, boxes under half of the best score are omitted.
    """
    image = read_image(sample.img_path) if image is None else np.ascontiguousarray(image)
    if isinstance(sample, SegDataSample):
        return _draw_episode(image, sample)
    return _draw_detections(image, sample, classes, score_threshold)


def join_panels(rows: Sequence[Panels]) -> np.ndarray:
    """Lay out rows of panels under the first row's titles."""
    return create_image_grid([list(row.values()) for row in rows], list(rows[0]))


def save_panels(path: Path, rows: Sequence[Panels]) -> None:
    """Write `join_panels` as a JPEG file."""
    write_atomically(path, encode_jpeg(join_panels(rows), 88))


@VISUALIZERS.register_module()
class ResultVisualizer(Visualizer):
    """Draws each stage of a detector, or an episode's support, ground truth and prediction."""

    def add_datasample(
        self,
        name: str,
        image: np.ndarray,
        data_sample: Any = None,
        show: bool = False,
        wait_time: float = 0,
        out_file: str | None = None,
        pred_score_thr: float | None = None,
        step: int = 0,
        **unused: Any,
    ) -> None:
        """Draw on an RGB image. The figure goes to `out_file`, or else to the backends."""
        classes = (self.dataset_meta or {}).get("classes", ())
        figure = join_panels([draw_panels(data_sample, classes, image, pred_score_thr)])
        self.set_image(figure)
        if show:
            self.show(figure, win_name=name, wait_time=wait_time)
        if out_file:
            write_atomically(Path(out_file), encode_jpeg(figure, 88))
        else:
            self.add_image(name, figure, step)
