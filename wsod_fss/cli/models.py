"""`export` and `demo`."""

from argparse import Namespace
from pathlib import Path

from wsod_fss import apis
from wsod_fss.serialization.model_directory import BUNDLED_MODELS, read_model_directory


def run_export(args: Namespace) -> None:
    """Run `wsod-fss export`. Inputs are validated first, as importing a model takes seconds."""
    models = list(BUNDLED_MODELS) if args.model is None else [args.model]
    for model in models:
        read_model_directory(BUNDLED_MODELS.get(model, Path(model)))
    for model in models:
        print(*apis.export_onnx(model, args.out, args.custom_imports), sep="\n")


def run_demo(args: Namespace) -> None:
    """Run `wsod-fss demo`."""
    print(f"Report: {apis.run_demo(args.out)}")
