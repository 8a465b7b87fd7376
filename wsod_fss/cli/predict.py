"""`segment` and `detect`. Inputs are validated first, as importing a model takes seconds."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from wsod_fss import apis
from wsod_fss.annotations.masks.supports import read_supports
from wsod_fss.cli.exit_status import EXIT_SUCCESS, print_message, report_skipped
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import escape_unprintable, format_truncated_list
from wsod_fss.images.decoding import MIN_SIDE, read_reduced_image
from wsod_fss.images.discovery import ImageFile, find_images
from wsod_fss.images.tiling import parse_tile_size
from wsod_fss.jobs.executor import Inferencer, run_job
from wsod_fss.jobs.output_directory import find_output_directories
from wsod_fss.jobs.planning import find_job_images, plan_job
from wsod_fss.report.supports import format_self_check_scores, format_self_check_warning
from wsod_fss.serialization.model_directory import read_model_directory


def run_segment(args: Namespace) -> int:
    """Run `wsod-fss segment` and return its exit status."""
    for support in args.support:
        if len(support) not in (2, 3):
            raise InputError(
                f"--support {' '.join(support)}: give IMAGE MASK, or IMAGE MASK NAME. "
                "Repeat --support for each example."
            )
    images = _check_inputs(args)
    negatives = _find_negatives(args.negative)
    supports = read_supports([tuple(support) for support in args.support])
    segmenter = apis.FewShotSegInferencer(
        args.model,
        device=args.device,
        precision=args.precision,
        backbone=args.backbone,
        instances=args.instances,
        tile_size=args.tile_size,
        refine=args.refine,
        sam=args.sam,
        fast=args.fast,
        batch_size=args.batch_size,
        custom_imports=args.custom_imports,
    )
    segmenter.set_support(supports, negative=negatives)
    _print_self_check(segmenter.self_check)
    return _run_job(segmenter, images, args)


def run_detect(args: Namespace) -> int:
    """Run `wsod-fss detect` and return its exit status."""
    images = _check_inputs(args)
    detector = apis.WeakDetInferencer(
        args.model,
        device=args.device,
        precision=args.precision,
        score_thr=args.score_thr,
        tile_size=args.tile_size,
        fast=args.fast,
        batch_size=args.batch_size,
        custom_imports=args.custom_imports,
    )
    return _run_job(detector, images, args)


def _check_inputs(args: Namespace) -> list[ImageFile]:
    """Validate the arguments that both commands have, and return the input images."""
    args.tile_size = parse_tile_size(args.tile_size)  # Not by argparse: this imports NumPy.
    images = find_job_images(args.images, args.out, args.exclude)
    if args.out.exists():  # Only earlier results can conflict. The job plans again under its lock.
        plan_job(args.images, images, args.out, args.prune)
    if args.model:
        read_model_directory(args.model)
    return images


def _find_negatives(inputs: list[Path]) -> list[Path]:
    """List the images of `--negative`, and check that each can be decoded."""
    excluded = find_output_directories(inputs)
    paths = [image.path for path in inputs for image in find_images([path], excluded)]
    for path in paths:
        read_reduced_image(path, MIN_SIDE)
    return list(dict.fromkeys(paths))


def _print_self_check(self_check: Mapping[str, float]) -> None:
    if scores := format_self_check_scores(self_check):
        text = ", ".join(f"{name} {score}" for name, score in scores.items())
        print(f"Self-check IoU on the support: {escape_unprintable(text)}.", flush=True)
    if warning := format_self_check_warning(self_check):
        print_message("warning", warning)


def _run_job(inferencer: Inferencer, images: list[ImageFile], args: Namespace) -> int:
    summary = run_job(inferencer, args.images, images, args.out, args.formats, args.prune)
    if not summary.is_final:
        return EXIT_SUCCESS
    status = report_skipped(summary.skipped)
    if summary.preserved_files:
        names = format_truncated_list(summary.preserved_files)
        print_message("kept", f"your version of {names}. Delete a file to have it regenerated.")
    if summary.retained_count:
        print(f"Images that keep their earlier results: {summary.retained_count}.")
    if summary.pruned_count:
        print(f"Images whose results were pruned: {summary.pruned_count}.")
    image_count = summary.labeled_count + len(summary.skipped)
    print(f"Labeled {summary.labeled_count} of {image_count} images. Report: {summary.report}")
    return status
