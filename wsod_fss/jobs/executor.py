"""Running an inferencer over many images: streamed, resumable, and sharded across ranks."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from wsod_fss.errors import InputError
from wsod_fss.exporters import FORMATS
from wsod_fss.fileio.atomic import OutputPathError
from wsod_fss.images.decoding import ImageLike, read_reduced_image
from wsod_fss.images.discovery import ImageFile, resolve_path
from wsod_fss.images.drawing import downscale_image
from wsod_fss.jobs.output_directory import OutputDirectory, get_rank_and_world_size
from wsod_fss.jobs.planning import find_job_images, plan_job
from wsod_fss.jobs.records import FileVersion, read_file_version
from wsod_fss.jobs.store import REPORT_FILENAME, JobStore
from wsod_fss.progress import create_progress_bar
from wsod_fss.report.previews import THUMBNAIL_SIDE
from wsod_fss.report.supports import create_support_preview
from wsod_fss.results import Detections, Segmentation

ResultOrError = Segmentation | Detections | InputError

WRITER_THREAD_COUNT = min(4, max(1, (os.cpu_count() or 1) // 2))
"""Enough for a GPU's throughput. Each thread holds one full-resolution mask."""
MAX_CONCURRENT_WRITE_PIXELS = 25_000_000
"""The results of larger images are written one at a time, to bound the peak memory."""


class Inferencer(Protocol):
    """The interface that a job needs from a model.

    The report also shows the attributes `support` and `self_check`, if the model has them.
    """

    @property
    def names(self) -> list[str]:
        """The class names."""

    @property
    def identity(self) -> dict[str, Any]:
        """The JSON-serializable settings that determine the results."""

    def stream(self, images: Iterable[ImageLike], /) -> Iterator[ResultOrError]:
        """Yield a result per image, in order, or the error of an unreadable image."""


@dataclass
class JobSummary:
    """The outcome of `label_photos`."""

    labeled_count: int
    """The input images with a current result, from this run or an earlier one."""
    skipped: list[str]
    """One message per input image that could not be labeled."""
    report: Path
    """The path of report.html."""
    retained_count: int = 0
    """The images that keep an earlier result, but were not inputs or were skipped."""
    pruned_count: int = 0
    """The images whose results this process deleted."""
    preserved_files: list[str] = field(default_factory=list)
    """The files that were not replaced or deleted, because the user edited or added them."""
    is_final: bool = True
    """False in a rank that finished before others; the last rank summarizes the job."""


def label_photos(
    inferencer: Inferencer,
    inputs: Sequence[str | os.PathLike] | str | os.PathLike,
    out: str | os.PathLike,
    formats: Sequence[str] = (),
    *,
    exclude: Sequence[str] = (),
    prune: bool = False,
) -> JobSummary:
    """Label images into the directory `out`, reusing the results that are already there.

    Args:
        inferencer: The model, with its support set if it needs one.
        inputs: Image files, and directories to search recursively.
        out: A new or empty directory, or that of an earlier run with the same settings.
        formats: Any of "yolo", "voc" and "labelme", in addition to COCO, masks and the report.
        exclude: Globs of images to omit, matched against relative paths and base names.
        prune: Delete the results of images that are not inputs. By default they are kept.
    """
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    formats = [formats] if isinstance(formats, str) else formats
    if unknown := [name for name in formats if name not in FORMATS]:
        raise InputError(f'unknown format "{unknown[0]}". Choose from {", ".join(FORMATS)}.')
    out = Path(out)
    images = find_job_images(inputs, out, [exclude] if isinstance(exclude, str) else exclude)
    return run_job(inferencer, inputs, images, out, formats, prune)


def run_job(
    inferencer: Inferencer,
    inputs: Sequence[str | os.PathLike],
    images: Sequence[ImageFile],
    out: Path,
    formats: Sequence[str],
    prune: bool,
) -> JobSummary:
    """Like `label_photos`, for the `images` that `find_job_images` has found under `inputs`."""
    rank, world_size = get_rank_and_world_size()
    names, settings = inferencer.names, {"classes": inferencer.names, **inferencer.identity}

    directory = OutputDirectory(out, rank)
    try:
        with directory.directory_lock:
            plan = plan_job(inputs, images, out, prune)
            sources = [[image.name, plan.index[image.name].source] for image in plan.images]
            formats = directory.acquire(settings, formats, [world_size, prune, sources])
            store = JobStore(directory, plan, names, formats)
            if not directory.has_other_ranks():
                directory.remove_temporary_files()
                if prune:  # Before the index is written: a new image may take a pruned name.
                    store.prune_results()
                plan.write_index(out)

        shard = plan.images[rank::world_size]
        failures = _label_images(inferencer, shard, store, show_progress=rank == 0)

        with directory.directory_lock:
            directory.release()
            if directory.has_other_ranks():
                # Only the last rank reports skips: torchrun stops all ranks when one exits with 1.
                labeled_count = len(shard) - len(failures)
                return JobSummary(labeled_count, [], out / REPORT_FILENAME, is_final=False)
            # The last rank completes the other shards, so no rank waits for another, and a rank
            # that was killed or never started leaves no image unlabeled.
            if world_size > 1:
                store.manifest.read_journals()
                remaining = [image for i, image in enumerate(plan.images) if i % world_size != rank]
                failures |= _label_images(inferencer, remaining, store, show_progress=False)
            skipped = [image for image in plan.images if image in failures]
            labeled_names = {image.name for image in plan.images if image not in failures}
            retained_count = store.update_retained_results(labeled_names)
            support = getattr(inferencer, "support", None)
            store.write_summary_files(
                [_redact_paths(failures[image], image, out) for image in skipped],
                support and create_support_preview(support, getattr(inferencer, "self_check", {})),
            )
    finally:
        directory.release()
    return JobSummary(
        len(labeled_names),
        [failures[image] for image in skipped],
        out / REPORT_FILENAME,
        retained_count,
        len(plan.pruned_names),
        sorted(store.manifest.preserved_files),
    )


def _label_images(
    inferencer: Inferencer, images: Sequence[ImageFile], store: JobStore, show_progress: bool
) -> dict[ImageFile, str]:
    """Update the results of `images`, and return the error message of each one that failed."""
    checked = create_progress_bar(images, "Checking", len(images), 0, show_progress)
    pending = [image for image in checked if not store.reuse_result(image)]
    if not pending:
        return {}
    failures = {}
    reused_count = len(images) - len(pending)
    with (
        create_progress_bar(None, "Labeling", len(images), reused_count, show_progress) as bar,
        ThreadPoolExecutor(WRITER_THREAD_COUNT) as writers,
    ):
        for image, future in _submit_writes(inferencer, pending, store, writers):
            if message := future.result():
                failures[image] = message
            bar.update()
    return failures


def _submit_writes(
    inferencer: Inferencer,
    images: Sequence[ImageFile],
    store: JobStore,
    writers: ThreadPoolExecutor,
) -> Iterator[tuple[ImageFile, Future[str | None]]]:
    """Run inference at most `WRITER_THREAD_COUNT` images ahead of the completed writes."""
    versions: deque[FileVersion] = deque()

    def iterate_paths() -> Iterator[Path]:
        for image in images:
            # Read before inference, so that the next run detects a concurrent modification.
            versions.append(read_file_version(image.path))
            yield image.path

    submitted: deque[tuple[ImageFile, Future[str | None]]] = deque()
    for image, result in zip(images, inferencer.stream(iterate_paths()), strict=True):
        future = writers.submit(_save_result, store, image, versions.popleft(), result)
        submitted.append((image, future))
        pixel_count = 0 if isinstance(result, InputError) else math.prod(result.size)
        max_pending = WRITER_THREAD_COUNT if pixel_count <= MAX_CONCURRENT_WRITE_PIXELS else 0
        while len(submitted) > max_pending:
            yield submitted.popleft()
    yield from submitted


def _save_result(
    store: JobStore, image: ImageFile, version: FileVersion, result: ResultOrError
) -> str | None:
    """Return the message of an error that affects only this image; raise any other."""
    if isinstance(result, InputError):
        return str(result)
    try:
        rgb = downscale_image(read_reduced_image(image.path, THUMBNAIL_SIDE)[0], THUMBNAIL_SIDE)
    except InputError as error:
        return str(error)
    try:
        store.save_result(image, version, result, rgb)
    except OutputPathError as error:
        return f"{image.path}: {error}"
    return None


def _redact_paths(message: str, image: ImageFile, out: Path) -> str:
    """Remove local directory names from a message, as the report may be shared."""
    cause = message.removeprefix(f"{image.path}: ").removeprefix(f"{out}{os.sep}")
    for path in (resolve_path(image.path), image.path.absolute(), image.path):
        cause = cause.replace(str(path), image.path.name)
    return f"{image.name}: {cause}"
