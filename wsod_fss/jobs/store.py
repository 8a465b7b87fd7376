"""A job's output files, written from each image's result or stored record."""

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from wsod_fss.annotations.model_labels import YOLO_CHECKSUM_FILENAME, compute_yolo_checksum
from wsod_fss.annotations.readers.geometry import MaskPatch
from wsod_fss.exporters.coco_json import format_coco_json
from wsod_fss.exporters.counts_csv import format_counts_csv
from wsod_fss.exporters.labelme_json import format_labelme_json
from wsod_fss.exporters.labels import Box, ImageLabels, Polygon, Region, encode_regions
from wsod_fss.exporters.palette_png import encode_palette_png
from wsod_fss.exporters.polygons import iterate_region_polygons
from wsod_fss.exporters.rle import encode_patch
from wsod_fss.exporters.voc_xml import format_voc_xml
from wsod_fss.exporters.yolo_dataset import (
    convert_image,
    format_yolo_metadata,
    get_yolo_stem,
    is_linkable,
)
from wsod_fss.exporters.yolo_txt import format_yolo_labels
from wsod_fss.fileio.atomic import OutputPathError
from wsod_fss.images.discovery import ImageFile, resolve_path
from wsod_fss.jobs.manifest import OutputManifest
from wsod_fss.jobs.output_directory import OutputDirectory
from wsod_fss.jobs.planning import JobPlan, get_relative_path
from wsod_fss.jobs.records import FileVersion, Record, get_record_path, read_record, write_record
from wsod_fss.report.previews import create_preview
from wsod_fss.report.report import format_report_html, get_preview_paths
from wsod_fss.report.supports import SupportPreview
from wsod_fss.results import Detections, Instances, Segmentation

PREDICTIONS_FILENAME = "predictions.json"
COCO_DATASET_FILENAME = "coco/annotations/instances_default.json"
COCO_IMAGE_DIRECTORY = "coco/images/default"
"""Datumaro, CVAT's importer, requires both paths, even if the directory is empty."""
COUNTS_FILENAME = "counts.csv"
REPORT_FILENAME = "report.html"
YOLO_CHECKSUM_PATH = f"yolo/labels/{YOLO_CHECKSUM_FILENAME}"
LABEL_FILE_PATTERNS = {
    "masks": "masks/{}.png",
    "yolo": "yolo/labels/{}.txt",
    "voc": "voc/{}.xml",
    "labelme": "labelme/{}.json",
}


class JobStore:
    """Writes results. An image is complete once its record exists, so that is written last."""

    def __init__(
        self,
        directory: OutputDirectory,
        plan: JobPlan,
        names: Sequence[str],
        formats: Sequence[str],
    ) -> None:
        self.manifest = OutputManifest(directory.root, directory.journal_path)
        self.manifest.read_journals()
        self._root, self._real_root = directory.root, resolve_path(directory.root)
        self._plan, self._names, self._formats = plan, names, formats

    def prune_results(self) -> None:
        """Delete the plan's pruned records, and every generated file of no remaining image."""
        for name in self._plan.pruned_names:
            get_record_path(self._root, name).unlink(missing_ok=True)
        retained = {PREDICTIONS_FILENAME, COCO_DATASET_FILENAME, COUNTS_FILENAME, REPORT_FILENAME}
        retained.add(YOLO_CHECKSUM_PATH)
        retained.update(f"yolo/{name}" for name in format_yolo_metadata([], {}))
        for record in self._iterate_records():
            retained.update(get_preview_paths(record.labels.name), [record.yolo_image])
            retained.update(self._get_label_filenames(record.labels.name).values())
        self.manifest.remove_files_except(retained)

    def reuse_result(self, image: ImageFile) -> bool:
        """Whether the image has a current result. If so, its missing label files are written."""
        record = read_record(self._root, image.name)
        if record is None:
            return False
        previews = get_preview_paths(image.name)[: 2 if record.report_entry["stages"] else 1]
        version = record.read_matching_version(image.path)
        if version is None or not all((self._root / name).exists() for name in previews):
            return False
        try:
            self._update_label_files(record, version)
        except OutputPathError:  # `save_result` raises it again, and the image is then skipped.
            return False
        return True

    def save_result(
        self,
        image: ImageFile,
        version: FileVersion,
        result: Segmentation | Detections,
        rgb: np.ndarray,
    ) -> None:
        """Write an image's files and record. `rgb` is the upright image at any scale."""
        if previous := read_record(self._root, image.name):
            # Without a version, the record stays in the outputs but is never reused.
            write_record(self._root, replace(previous, version=FileVersion([], ""), file_hashes={}))
            self.manifest.remove_file(previous.yolo_image)
        preview = create_preview(rgb, result)
        record = Record(version, _convert_result(image.name, result), preview.report_entry)
        self._write_label_files(record, lambda: np.asarray(result.mask))
        thumbnail_name, heatmaps_name = get_preview_paths(image.name)
        self.manifest.write_file(thumbnail_name, preview.thumbnail)
        if preview.heatmaps:
            self.manifest.write_file(heatmaps_name, preview.heatmaps)
        write_record(self._root, record)

    def update_retained_results(self, labeled_names: set[str]) -> int:
        """Write the missing label files of all other images with results, and count them."""
        retained_count = 0
        for name in self._plan.index:
            if name not in labeled_names and (record := read_record(self._root, name)):
                retained_count += 1
                with suppress(OutputPathError):
                    self._update_label_files(record, record.version)
        return retained_count

    def write_summary_files(
        self, skipped_messages: Sequence[str], support: SupportPreview | None
    ) -> None:
        """Write the files that cover all images."""

        def iterate_labels() -> Iterator[ImageLabels]:
            return (record.labels for record in self._iterate_records())

        write_file = self.manifest.write_file
        write_file(PREDICTIONS_FILENAME, format_coco_json(self._names, iterate_labels))
        write_file(
            COCO_DATASET_FILENAME, format_coco_json(self._names, iterate_labels, as_polygons=True)
        )
        (self._root / COCO_IMAGE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        first_image = next(iterate_labels(), None)
        if first_image and first_image.annotation_kind != "class mask":
            write_file(COUNTS_FILENAME, format_counts_csv(self._names, iterate_labels()))
        else:
            self.manifest.remove_file(COUNTS_FILENAME)
        if "yolo" in self._formats:
            has_objects = {
                record.yolo_image.removeprefix("yolo/"): bool(
                    record.labels.boxes or record.labels.polygons
                )
                for record in self._iterate_records()
                if self._has_yolo_image(record)
            }
            for name, content in format_yolo_metadata(self._names, has_objects).items():
                write_file(f"yolo/{name}", content)
            checksums = (f"{record.yolo_checksum}\n" for record in self._iterate_records())
            write_file(YOLO_CHECKSUM_PATH, checksums)
        entries = ((record.labels.name, record.report_entry) for record in self._iterate_records())
        write_file(
            REPORT_FILENAME, format_report_html(self._names, entries, skipped_messages, support)
        )

    def _update_label_files(self, record: Record, version: FileVersion) -> None:
        updated = replace(record, version=version)
        self._write_label_files(updated, record.labels.decode_label_map)
        if updated != record:
            write_record(self._root, updated)

    def _write_label_files(self, record: Record, get_label_map: Callable[[], np.ndarray]) -> None:
        """Write the files that are missing or outdated, and note them in `record`."""
        labels, source = record.labels, self._plan.index[record.labels.name].source
        source_path = Path(os.path.normpath(self._real_root / source))
        filenames = self._get_label_filenames(labels.name)
        if labels.regions is None:
            del filenames["masks"]
        get_yolo_text = cache(lambda: format_yolo_labels(labels))
        formatters: dict[str, Callable[[], bytes | str]] = {
            "masks": lambda: encode_palette_png(get_label_map()),
            "yolo": get_yolo_text,
            "voc": lambda: format_voc_xml(labels, self._names),
            "labelme": lambda: format_labelme_json(
                labels, self._names, self._get_link_target(source_path, filenames["labelme"])
            ),
        }
        previous_hashes = record.file_hashes if record.source == source else {}
        record.source = source
        record.file_hashes = {
            name: content_hash
            for name, content_hash in previous_hashes.items()
            if self.manifest.compute_hash(name) == content_hash
        }
        for label_format, name in filenames.items():
            if name not in record.file_hashes:
                record.file_hashes[name] = self.manifest.write_file(
                    name, formatters[label_format]()
                )
        if "yolo" in filenames and not record.yolo_checksum:
            record.yolo_checksum = compute_yolo_checksum(filenames["yolo"], get_yolo_text())
        needs_yolo_image = "yolo" in self._formats and record.yolo_image not in record.file_hashes
        if needs_yolo_image and record.read_matching_version(source_path):
            self._write_yolo_image(record, source_path)

    def _write_yolo_image(self, record: Record, source_path: Path) -> None:
        stem = f"yolo/images/{get_yolo_stem(self._plan.index[record.labels.name].stem)}"
        if is_linkable(source_path):
            name = stem + source_path.suffix
            content_hash = self.manifest.link_file(name, self._get_link_target(source_path, name))
        else:
            suffix, content = convert_image(source_path)
            name = stem + suffix
            content_hash = self.manifest.write_file(name, content)
        record.yolo_image, record.file_hashes[name] = name, content_hash

    def _has_yolo_image(self, record: Record) -> bool:
        """False also for a symlink to a retained image that is now missing or modified."""
        path = self._root / record.yolo_image
        return bool(record.read_matching_version(path)) if path.is_symlink() else path.is_file()

    def _get_link_target(self, source_path: Path, filename: str) -> str:
        directory = resolve_path(self._real_root / posixpath.dirname(filename))
        return get_relative_path(source_path, directory)

    def _get_label_filenames(self, image_name: str) -> dict[str, str]:
        stem = self._plan.index[image_name].stem
        return {
            name: LABEL_FILE_PATTERNS[name].format(get_yolo_stem(stem) if name == "yolo" else stem)
            for name in ("masks", *self._formats)
        }

    def _iterate_records(self) -> Iterator[Record]:
        return (record for name in self._plan.index if (record := read_record(self._root, name)))


def _encode_instances(instances: Instances) -> Iterator[Region]:
    for index, (x1, y1, x2, y2) in enumerate(instances.boxes.astype(int).tolist()):
        patch = MaskPatch((slice(y1, y2), slice(x1, x2)), instances.cropped_masks[index])
        score = round(float(instances.scores[index]), 6)
        yield Region(int(instances.labels[index]), score, encode_patch(patch, instances.size))


def _convert_result(name: str, result: Segmentation | Detections) -> ImageLabels:
    labels = ImageLabels(name, int(result.size[0]), int(result.size[1]), None, None)
    if isinstance(result, Segmentation):
        labels.regions = encode_regions(result.mask, result.presence)
        if result.instances is not None:
            labels.instances = list(_encode_instances(result.instances))
        labels.polygons = [
            Polygon(region.label, region.score, polygon.ravel().tolist())
            for region, polygon in iterate_region_polygons(labels, along_edges=True)
        ]
        return labels
    labels.boxes = [
        Box(int(label), round(float(score), 6), box.astype(float).round(2).tolist())
        for label, score, box in zip(result.labels, result.scores, result.boxes, strict=True)
    ]
    if result.mask is not None:
        labels.regions = encode_regions(result.mask, result.tag_scores)
    return labels
