"""The review of `fit` as an HTML page.

The page is saved with the model, which may be shared, so its images are kept in the cache.
"""

import hashlib

import numpy as np

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.evaluation.fit_review import FitReview
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.cache import get_cache_root
from wsod_fss.fileio.text import escape_unprintable
from wsod_fss.images.decoding import read_reduced_image
from wsod_fss.images.drawing import downscale_image, draw_boxes, draw_heatmap, encode_jpeg
from wsod_fss.report.pages import TEMPLATES

IMAGE_SIDE = 400
MAX_EXAMPLES, MAX_EXAMPLES_PER_CLASS = 120, 4


def render_review_page(review: FitReview) -> str:
    """Return the page, with each class's boxes and maps on some of its validation images."""
    count = min(max(MAX_EXAMPLES // len(review.evidence), 1), MAX_EXAMPLES_PER_CLASS)
    galleries = []
    for label in sorted(range(len(review.evidence)), key=lambda k: not review.evidence[k].problems):
        is_positive = review.table.tags[:, label] == PRESENT
        indices = np.flatnonzero(is_positive & review.held_out)
        indices = indices[np.argsort(-review.box_scores[indices, label], kind="stable")]
        ranks = np.linspace(0, len(indices) - 1, min(count, len(indices))).round().astype(int)
        selected = indices[ranks] if len(indices) else np.flatnonzero(is_positive)[:1]
        examples = [_draw_example(review, index, label) for index in selected]
        galleries.append((review.evidence[label], examples))
    template = TEMPLATES.get_template("review.html")
    return template.render(sections=review.iterate_sections(), galleries=galleries)


def _draw_example(review: FitReview, index: int, label: int) -> tuple[str, str]:
    """Return a caption and the URI of a JPEG of the boxes beside the map."""
    image, result = review.table.images[index], review.detections[index]
    rgb = downscale_image(read_reduced_image(image.path, IMAGE_SIDE)[0], IMAGE_SIDE)
    kept = (result.labels == label) & (result.scores >= review.score_thresholds[label])
    boxes = result.boxes[kept] * rgb.shape[1] / result.size[1]
    panels = [draw_boxes(rgb, boxes, [""] * len(boxes), result.labels[kept])]
    panels += [draw_heatmap(rgb, maps[label]) for maps in list(result.stage_maps.values())[-1:]]
    caption = f"{escape_unprintable(image.name)}: best score {review.box_scores[index, label]:.2f}"
    caption += "" if review.held_out[index] else " (a training image)"
    jpeg = encode_jpeg(np.hstack(panels))
    path = get_cache_root().absolute() / "reviews" / f"{hashlib.sha256(jpeg).hexdigest()[:24]}.jpg"
    write_atomically(path, jpeg)
    return caption, path.as_uri()
