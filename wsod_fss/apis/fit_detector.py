"""Training a detector on a user's tagged images.

Modules that import torch load only after the inputs have been checked.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from wsod_fss import __version__
from wsod_fss.annotations.label_values import ABSENT, MAX_CLASSES, PRESENT, UNKNOWN
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.annotations.tags.builder import get_tag_key
from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.apis.fit_options import FitOptions, parse_fit_options
from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import atomic_directory, write_atomically
from wsod_fss.fileio.cache import get_cache_root
from wsod_fss.fileio.hashing import hash_file_cached, hash_json
from wsod_fss.fileio.text import escape_unprintable, format_truncated_list
from wsod_fss.images.decoding import read_reduced_image
from wsod_fss.images.discovery import ImageFile, resolve_path
from wsod_fss.jobs.output_directory import check_directory_empty, find_output_directories
from wsod_fss.progress import create_progress_bar

if TYPE_CHECKING:
    from wsod_fss.evaluation.fit_review import FitReview

REVIEW_FILENAME, REVIEW_PAGE_FILENAME = "review.md", "review.html"
MAX_UNLABELED_IMAGES = 200


@dataclass
class FitSummary:
    """The result of `fit`.

    Attributes:
        model: The model directory, or None after a dry run.
        review: The validation results, or None after a dry run.
        skipped: An error message for each unreadable image.
        text: The review as Markdown, or the class counts after a dry run.
        table: The tags as they were read.
    """

    model: Path | None
    review: "FitReview | None"
    skipped: list[str]
    text: str
    table: TagTable


def fit(
    images: str | os.PathLike,
    tags: str | os.PathLike | None = None,
    *,
    out: str | os.PathLike | None = None,
    boxes: str | os.PathLike | None = None,
    init: str | os.PathLike | None = None,
    epochs: int | None = None,
    input_size: int | str = "auto",
    backbone: str | None = None,
    dry_run: bool = False,
    unlisted: str = "absent",
    image_column: str | int | None = None,
    tag_column: str | int | Sequence[str | int] = (),
    tag_separator: str | None = None,
    negative_tag: str | Sequence[str] = (),
    skip_missing: bool = False,
    exclude: str | Sequence[str] = (),
    sam: bool = False,
    device: str | None = None,
    precision: str = "auto",
    seed: int = 0,
    options: dict | None = None,
) -> FitSummary:
    """Print the class counts and train a detector. Calling it again resumes an interrupted run.

    Args:
        images: The image directory.
        tags: A table or annotation files. Without `tags` and `boxes`, each directory in `images`
            is a class.
        boxes: An annotation file or directory; each image that it lists is fully annotated.
        init: A model directory to continue from.
        epochs: The passes over the images; by default chosen from the data.
        input_size: The long side that images are resized to, in px, or "auto".
        backbone: DINOv2's "small", "base" or "large"; by default that of `init`, or "small".
        out: A new or empty directory for the model. Required unless `dry_run` is set.
        dry_run: Only read the tags, and return the class counts instead of printing them.
        options: Config overrides, as for `--cfg-options`.

    The other keywords are the options of `wsod-fss fit`; see docs/fit.md and docs/tags.md.
    """
    if not dry_run:
        output_directory = _check_output_directory(out)
    settings = parse_fit_options(
        init,
        epochs,
        input_size,
        backbone,
        sam=bool(sam),
        precision=precision,
        seed=seed,
        overrides=options or {},
    )
    source_table = read_tags(
        images,
        tags,
        boxes=boxes,
        unlisted=unlisted,
        image_column=image_column,
        tag_column=tag_column,
        tag_separator=tag_separator,
        negative_tag=negative_tag,
        skip_missing=skip_missing,
        exclude=exclude,
        exclude_paths=find_output_directories([images]),
    )
    counts_text, source = format_class_counts(source_table), Path(tags or boxes or images)
    table = _add_init_classes(source_table, settings)
    if dry_run:
        _print_notes(table.notes + _find_constant_classes(table, settings)[1])
        return FitSummary(None, None, [], counts_text, source_table)
    _drop_constant_classes(table, source, settings)  # Fails before any image is decoded.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(counts_text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)
    has_tags = bool(tags or not boxes)
    table, skipped = _drop_unreadable_images(table if has_tags else _limit_unlabeled_images(table))
    table = _drop_constant_classes(table, source, settings)
    _print_notes(table.notes)
    review = _train_model(table, has_tags, settings, device, output_directory)
    page = escape_unprintable(str(output_directory / REVIEW_PAGE_FILENAME))
    text = f"{review.format_markdown()}\n\nThe predicted boxes are shown in {page}"
    text += f"\nThe model is in {escape_unprintable(str(output_directory))}"
    return FitSummary(output_directory, review, skipped, text, source_table)


def _train_model(
    table: TagTable, has_tags: bool, options: FitOptions, device: str | None, out: Path
) -> "FitReview":
    """Train or resume, and write the model and its review to `out`."""
    from wsod_fss.apis.fit_page import render_review_page
    from wsod_fss.apis.fit_training import train_and_review
    from wsod_fss.evaluation.fit_review import DOUBTFUL_TAGS_FILENAME
    from wsod_fss.evaluation.tag_review import split_validation_set

    hashes = np.array([hash_file_cached(image.path) for image in table.images])
    is_annotated = table.is_annotated
    is_labeled, held_out = is_annotated | has_tags, np.zeros_like(is_annotated)
    held_out[is_labeled] = split_validation_set(
        table.tags[is_labeled], hashes[is_labeled].tolist(), options.seed, is_annotated[is_labeled]
    )
    boxes = list(map(table.boxes.get, table.images))
    job = [hashes.tolist(), table.tags.tolist(), table.classes, boxes, has_tags, asdict(options)]
    work_dir = get_cache_root() / "fits" / hash_json([job, __version__])
    work_dir.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(work_dir.with_suffix(".lock")):
        work_dir.mkdir(exist_ok=True)
        is_training = is_labeled & ~held_out
        saved, review = train_and_review(table, is_training, held_out, work_dir, options, device)
        # If writing fails, work_dir remains, so the next call does not train again.
        with atomic_directory(out) as directory:
            thresholds = review.score_thresholds
            saved.write(directory, score_threshold=min(thresholds), score_thresholds=thresholds)
            write_atomically(directory / REVIEW_FILENAME, review.format_markdown() + "\n")
            write_atomically(directory / REVIEW_PAGE_FILENAME, render_review_page(review))
            write_atomically(directory / DOUBTFUL_TAGS_FILENAME, review.encode_doubtful_csv())
        shutil.rmtree(work_dir, ignore_errors=True)
    return review


def format_class_counts(table: TagTable) -> str:
    """Return a plain-text table of the number of images in each state, for each class."""
    negative_count = (table.tags == ABSENT).all(axis=1).sum()
    counts = [(table.tags == state).sum(axis=0) for state in (PRESENT, ABSENT, UNKNOWN)]
    rows = [("present", "absent", "unknown", "class"), *zip(*counts, table.classes, strict=True)]
    heading = (
        f"Images: {len(table.images)} ({negative_count} negative). Classes: {len(table.classes)}."
    )
    heading += f" Images with boxes: {len(table.boxes)}." if table.boxes else ""
    return "\n".join([heading, *("{:>8} {:>8} {:>8}  {}".format(*row) for row in rows)])


def _check_output_directory(out: str | os.PathLike | None) -> Path:
    """Raise now if the model could not be written to `out` after training."""
    if not out:
        raise InputError("--out is required without --dry-run. Pass a new or empty directory.")
    check_directory_empty(Path(out))
    target = resolve_path(Path(out))
    ancestor = next(path for path in (target, *target.parents) if os.path.lexists(path))
    try:  # Permission bits do not reveal a read-only share or a name that is too long.
        with tempfile.TemporaryDirectory(prefix=".", dir=ancestor) as probe:
            (probe / target.relative_to(ancestor)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot write ({error.strerror}). Pass another --out.") from None
    return Path(out)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"note: {escape_unprintable(note)}", file=sys.stderr)


def _get_read_error(image: ImageFile) -> str | None:
    try:
        read_reduced_image(image.path, 1)
    except InputError as error:
        return str(error)
    return None


def _drop_unreadable_images(table: TagTable) -> tuple[TagTable, list[str]]:
    """Return the table without the images that fail to decode, and their error messages."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = pool.map(_get_read_error, table.images)
        errors = list(create_progress_bar(results, "Checking", len(table.images), 0, True))
    rows = np.flatnonzero([error is None for error in errors])
    if not len(rows):
        raise InputError(f"no image is readable. The first error is: {errors[0]}")
    return table.select_rows(rows), list(filter(None, errors))


def _limit_unlabeled_images(table: TagTable) -> TagTable:
    """Keep the annotated images, and a sample of the others for the review to suggest from."""
    unlabeled = np.flatnonzero(~table.is_annotated)
    dropped = np.random.default_rng(0).permutation(unlabeled)[MAX_UNLABELED_IMAGES:]
    return table.select_rows(np.setdiff1d(np.arange(len(table.images)), dropped))


def _add_init_classes(table: TagTable, options: FitOptions) -> TagTable:
    """Return the table with the classes of `options.init` first, so that they keep their labels."""
    names = options.init_metadata.get("classes", [])
    columns = {get_tag_key(name): column for column, name in enumerate(table.classes)}
    missing = [name for name in names if get_tag_key(name) not in columns]
    notes = [*table.notes]
    if missing and not options.init_metadata["model"].get("assigner"):
        names = [name for name in names if name not in missing]
        notes.append(
            "--init is of another recipe, so its classes without a tag or box are not kept: "
            f"{format_truncated_list(missing, 20)}."
        )
    elif missing:
        notes.append(
            "These classes of --init have no tag or box, and may become less accurate: "
            f"{format_truncated_list(missing, 20)}."
        )
    order = [columns.pop(get_tag_key(name), -1) for name in names] + [*columns.values()]
    classes = [table.classes[k] if k >= 0 else names[label] for label, k in enumerate(order)]
    tags = np.pad(table.tags, [(0, 0), (0, 1)], constant_values=UNKNOWN)[:, order]
    return replace(table, classes=classes, tags=tags, notes=notes)


def _find_constant_classes(table: TagTable, options: FitOptions) -> tuple[np.ndarray, list[str]]:
    """Return a (num_classes,) mask of the classes that cannot be learned, and a note on each."""
    counts = (table.tags == PRESENT).sum(axis=0)
    names = [
        box.name
        for image in table.images
        for box in table.boxes.get(image, ())
        if not box.is_ignored
    ]
    known = set(map(get_tag_key, [*names, *options.init_metadata.get("classes", [])]))
    is_constant = (counts == 0) | (counts == len(table.images))
    is_constant &= [get_tag_key(name) not in known for name in table.classes]
    return is_constant, [
        f'"{table.classes[index]}" cannot be learned from tags, as it is '
        + (
            "in every image. Add images without it, or --boxes."
            if counts[index]
            else "in no usable image."
        )
        for index in np.flatnonzero(is_constant)
    ]


def _drop_constant_classes(table: TagTable, source: Path, options: FitOptions) -> TagTable:
    """Return the table without the classes that cannot be learned."""
    is_constant, notes = _find_constant_classes(table, options)
    classes = [table.classes[index] for index in np.flatnonzero(~is_constant)]
    if not classes:
        raise InputError(f"{source}: {notes[-1]}")
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{source}: {len(classes)} classes, over {MAX_CLASSES}. Merge some.")
    tags = table.tags[:, ~is_constant]
    return replace(table, classes=classes, tags=tags, notes=table.notes + notes)
