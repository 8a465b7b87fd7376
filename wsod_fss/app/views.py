"""The JSON that the page displays. Callers hold the session's lock."""

from collections import Counter
from typing import Any

import numpy as np

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.app.annotation import Annotation
from wsod_fss.app.images import get_editor_size
from wsod_fss.app.project import Task
from wsod_fss.app.schemas import GalleryQuery
from wsod_fss.app.session import Session
from wsod_fss.app.tag_file import ImageTags
from wsod_fss.exporters import FORMATS
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.images.decoding import read_image_size
from wsod_fss.images.drawing import get_class_color
from wsod_fss.report.supports import MIN_RELIABLE_IOU

PAGE_SIZE = 24
_JOB_FIELDS = ("kind", "status", "message", "completed_count", "total_count", "remaining_time")


class TaskView:
    """A snapshot of one task's annotations and predictions."""

    def __init__(self, session: Session, task: Task) -> None:
        self.session, self.task, self.images = session, task, session.images
        all_results = session.results.copy()  # The job's thread changes both dictionaries.
        self.results = all_results[task]
        self.predictions = self.results.predictions.copy()
        self.annotations = session.project.read_annotations(task)
        predicted_names = [name for results in all_results.values() for name in results.classes]
        self.classes = list(dict.fromkeys([*session.project.read_classes(), *predicted_names]))
        tags = session.project.read_tags() if task == "detect" else {}
        self.tags = _merge_tags(tags, self.annotations)

    def get_displayed_annotation(self, index: int) -> Annotation | None:
        """Return an image's own annotation, or else its prediction's."""
        predicted = self.predictions[index].annotation if index in self.predictions else None
        return self.annotations.get(self.images.names[index], predicted)

    def describe_summary(self) -> dict[str, Any]:
        """Return the classes with their counts, and the totals of the task."""
        tags = [states for name, states in self.tags.items() if name in self.images.indices]
        image_counts = Counter(n for states in tags for n in states if states[n] == PRESENT)
        object_counts = Counter[str]()
        for prediction in self.predictions.values():
            object_counts.update(prediction.counts)
        model = self.session.project.find_latest_model()
        return {
            "classes": [
                {
                    "name": name,
                    "color": get_class_color(label),
                    "image_count": image_counts[name],
                    "object_count": object_counts[name] if name in self.results.classes else None,
                }
                for label, name in enumerate(self.classes)
            ],
            "positive_count": sum(map(bool, tags)),
            "negative_count": tags.count({}),
            "annotated_count": len(self.annotations.keys() & self.images.indices.keys()),
            "predicted_count": len(self.predictions),
            "is_outdated": self.results.version != self.session.compute_version(self.task),
            "model": model and model.name,
            "unreliable_classes": [
                item for item in self.results.self_check.items() if item[1] < MIN_RELIABLE_IOU
            ],
        }

    def describe_gallery(self, query: GalleryQuery) -> dict[str, Any]:
        """Return the ordered indices of the images that match `query`, and one page of them."""
        search = query.search.casefold()
        order = [
            index
            for index, name in enumerate(self.images.names)
            if search in name.casefold()
            and query.filter in ("all", "labeled" if name in self.tags else "unlabeled")
        ]
        if query.sort == "certainty":
            certainties = {index: item.certainty for index, item in self.predictions.items()}
            order.sort(key=lambda index: certainties.get(index, 2))
        page = min(query.page, max(0, len(order) - 1) // PAGE_SIZE)
        items = map(self.describe_item, order[page * PAGE_SIZE : (page + 1) * PAGE_SIZE])
        return {
            "order": order,
            "page": page,
            "page_size": PAGE_SIZE,
            "items": list(items),
            "current": self.describe_item(min(query.current, len(self.images.names) - 1)),
        }

    def describe_item(self, index: int) -> dict[str, Any]:
        """Return an image's caption. `version` changes whenever its thumbnail does."""
        name, prediction = self.images.names[index], self.predictions.get(index)
        annotation = self.get_displayed_annotation(index)
        labels = [self.classes.index(n) for n in annotation.class_names] if annotation else []
        return {
            "index": index,
            "name": name,
            "version": hash_json(
                [annotation and vars(annotation), labels, name in self.annotations]
            ),
            "is_annotated": name in self.annotations,
            "has_boxes": name in self.annotations and bool(self.annotations[name].boxes),
            "tags": list(self.tags[name].items()) if name in self.tags else None,
            "counts": prediction and list(prediction.counts.items()),
            "certainty": prediction and prediction.certainty,
            "error": self.results.errors.get(index),
        }

    def describe_image(self, index: int) -> dict[str, Any]:
        """Return `describe_item`, with the image's size, annotation and prediction."""
        size = read_image_size(self.images.get_path(index))
        editor_size, prediction = get_editor_size(size), self.predictions.get(index)

        def describe(annotation: Annotation | None) -> dict[str, Any] | None:
            if annotation is None:
                return None
            runs = []
            if annotation.masks:
                runs = encode_runs(annotation.decode_label_map(self.classes, editor_size))
            boxes = [box._asdict() for box in annotation.boxes]
            return {"boxes": boxes, "runs": runs, "classes": self.classes}

        return self.describe_item(index) | {
            "size": size,
            "editor_size": editor_size,
            "annotation": describe(self.annotations.get(self.images.names[index])),
            "prediction": describe(prediction.annotation if prediction else None),
        }


def _merge_tags(
    tags: dict[str, ImageTags], annotations: dict[str, Annotation]
) -> dict[str, ImageTags]:
    """As in `fit`, boxes determine the tags, unless the image or the class has no box at all."""
    boxed_names = {name for item in annotations.values() for name in item.class_names}
    merged = dict(tags)
    for image_name, annotation in annotations.items():
        merged[image_name] = {
            name: state
            for name, state in tags.get(image_name, {}).items()
            if not annotation.boxes or name not in boxed_names
        } | dict.fromkeys(annotation.class_names, PRESENT)
    return merged


def describe_state(session: Session, query: GalleryQuery) -> dict[str, Any]:
    """Return everything that the page shows outside the editor."""
    state: dict[str, Any] = {"project": str(session.project.root), "formats": FORMATS}
    if job := session.runner.job:  # Read first: a finished job then implies complete results.
        state["job"] = {key: getattr(job, key) for key in _JOB_FIELDS} | {
            "is_canceling": job.cancel_event.is_set(),
            "command": job.command,
            "log": "\n".join(job.log.copy()),
        }
    if images := session.project.images:
        view = TaskView(session, query.task)
        state |= {"directory": str(images.root), "image_count": len(images.names)}
        state |= view.describe_summary() | view.describe_gallery(query)
    return state


def describe_tag_table(table: TagTable) -> dict[str, Any]:
    """Return the number of images in each state for each class, and the reader's notes."""
    counts = [(table.tags == state).sum(axis=0).tolist() for state in (PRESENT, ABSENT, UNKNOWN)]
    return {
        "image_count": len(table.images),
        "negative_count": int((table.tags == ABSENT).all(axis=1).sum()),
        "rows": list(zip(table.classes, *counts, strict=True)),
        "notes": table.notes,
    }


def encode_runs(label_map: np.ndarray) -> list[list[int]]:
    """Run-length encode an (h, w) label map in row-major order, as [label, length] pairs."""
    pixels = label_map.ravel()
    starts = np.r_[0, np.flatnonzero(pixels[1:] != pixels[:-1]) + 1]
    return np.c_[pixels[starts], np.diff(starts, append=len(pixels))].tolist()
