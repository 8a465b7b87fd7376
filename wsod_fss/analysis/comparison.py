"""Comparing configs on the same test samples, resumably."""

import glob
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dist import barrier

from wsod_fss.apis.config import is_key_used, load_config
from wsod_fss.apis.testing import (
    build_test_dataloader,
    evaluate,
    iterate_predictions,
    open_test_runner,
)
from wsod_fss.apis.training import train
from wsod_fss.datasets.pipelines import has_type
from wsod_fss.engine.run_state import collect_config_settings
from wsod_fss.errors import InputError
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.fileio.text import read_json
from wsod_fss.serialization.configs import iterate_dicts, normalize_config
from wsod_fss.serialization.model_directory import METADATA_FILENAME
from wsod_fss.serialization.saved_model import SavedModel
from wsod_fss.visualization.visualizer import draw_panels, save_panels

FIGURE_ROWS = 6
OTHER_METRICS = ("FB-IoU", "empty_when_absent", "CorLoc", "classification_mAP")


def compute_config_hash(config: Config) -> str:
    """Hash every setting that affects the trained weights."""
    loader = config.train_dataloader
    roots = [node["data_root"] for node in iterate_dicts(loader) if "data_root" in node]
    others = [config.get("load_from"), config.get("precision") or "auto", config.randomness]
    return hash_json(
        normalize_config([collect_config_settings(config), roots, loader.batch_size, others])
    )[:8]


@dataclass
class Comparison:
    """Trains and tests each config on each fold. `flags` are keywords of `load_config`.

    Without `folds`, a dataset that has folds uses all four. Without `shots`, the config's apply.
    """

    configs: Sequence[Path]
    folds: Sequence[int | None]
    shots: Sequence[int | None]
    refine: bool
    episodes: int | None
    flags: dict[str, Any]

    def __post_init__(self) -> None:
        loader = self._load_config(self.configs[0], "test").test_dataloader
        has_folds = any("fold" in node for node in iterate_dicts(loader))
        self.folds = self.folds or (range(4) if has_folds else [None])
        self.shots = self.shots or [None]

    def _load_config(self, path: Path, mode: str, **changes: Any) -> Config:
        other = "test" if mode == "train" else "train"
        options = {
            key: value
            for key, value in self.flags.get("options", {}).items()
            if is_key_used(mode, key) or not is_key_used(other, key)
        }
        return load_config(path, mode, **{**self.flags, **changes, "options": options})

    def _get_trained_model(self, path: Path, fold: int | None) -> Path:
        """Reuse a run only if the config that it saved has the same hash."""
        config = self._load_config(path, "train", fold=fold, resume=True)
        expected = compute_config_hash(config)
        prefix = f"{path.stem}_" if fold is None else f"{path.stem}_fold{fold}_"
        root = Path(self.flags["work_dir"])
        saved_configs = sorted(root.glob(f"{glob.escape(prefix)}*/{glob.escape(path.name)}"))
        matches = (
            p.parent for p in saved_configs if compute_config_hash(load_config(p)) == expected
        )
        config.work_dir = str(next(matches, root / f"{prefix}{expected}"))
        model = Path(config.work_dir) / "model"
        return model if (model / METADATA_FILENAME).exists() else train(config)

    def _load_test_config(
        self, path: Path, fold: int | None, shots: int | None
    ) -> tuple[Config, Path]:
        config = self._load_config(path, "test", fold=fold, shots=shots)
        if (self.episodes or self.refine) and "shots" not in config.test_dataloader.dataset:
            raise InputError(f"--episodes and --refine have no effect on {path.name}.")
        if self.episodes:
            config.test_dataloader.dataset.episodes = self.episodes
        model = self._get_trained_model(path, fold)
        config.work_dir = str(model.parent)
        return config, model

    def _get_metrics(
        self, path: Path, fold: int | None, shots: int | None, refine: bool
    ) -> dict[str, Any]:
        config, model = self._load_test_config(path, fold, shots)
        for metric in iterate_dicts(config.test_evaluator):
            if has_type(metric, "FewShotMetric") or has_type(metric, "VocBoxMetric"):
                metric["keep_resamples"] = True
        keys = ("model", "test_dataloader", "test_cfg", "test_evaluator", "corloc_split")
        settings = normalize_config([*map(config.get, keys), refine])
        out = model.parent / f"metrics_{hash_json(settings)[:8]}.json"
        if not out.exists():
            evaluate(config, model, refine=refine, out=out)
            barrier()
        return read_json(out)

    def _list_variants(self) -> list[tuple[Path, bool, str]]:
        pairs = itertools.product(self.configs, [False, True][: 1 + self.refine])
        return [(path, refine, path.stem + ", refined" * refine) for path, refine in pairs]

    def _summarize_folds(self, folds: Sequence[dict], reference: Sequence[dict]) -> dict[str, Any]:
        def average(key: str) -> float | str:
            return float(np.mean([fold[key] for fold in folds])) if key in folds[0] else ""

        name = _get_score_name(reference[0])
        pairs = zip(self.folds, folds, strict=True)
        row = {f"fold {fold}": metrics[name] for fold, metrics in pairs if fold is not None}
        error = np.linalg.norm([fold.get(f"{name}_standard_error", 0) for fold in folds])
        row[name] = f"{average(name):.1f}" + f" ± {1.96 * error / len(folds):.1f}" * bool(error)
        row |= {key.replace("_", " "): average(key) for key in OTHER_METRICS if key in reference[0]}
        return row | {f"{name} minus first": format_paired_difference(folds, reference)}

    def write_tables(self) -> str:
        """Write WORK/tables.md, and return its text."""
        parts = []
        for shots in self.shots:
            results = {
                title: [self._get_metrics(path, fold, shots, refine) for fold in self.folds]
                for path, refine, title in self._list_variants()
            }
            first = results[self.configs[0].stem]
            rows = [
                {"config": title} | self._summarize_folds(folds, first)
                for title, folds in results.items()
            ]
            table = format_markdown_table(list(rows[0]), [list(row.values()) for row in rows])
            data = "\n".join(f"- {metrics['data']}" for metrics in first)
            parts.append(f"## {shots}-shot\n\n" * bool(shots) + f"{data}\n\n{table}")
        parts.append("Intervals are 95%, from resampling the test set; seeds vary on top of that.")
        write_atomically(Path(self.flags["work_dir"]) / "tables.md", "\n\n".join(parts) + "\n")
        return "\n\n".join(parts)

    def write_figure(self) -> Path:
        """Draw the first samples, with one column for each method, and return the file's path."""
        rows: list[dict] = [{} for _ in range(FIGURE_ROWS)]
        for path, refine, title in self._list_variants():
            config, model = self._load_test_config(path, self.folds[0], self.shots[0])
            config.test_dataloader.dataset.limit = FIGURE_ROWS
            saved = SavedModel.open(model)
            with open_test_runner(config, saved, refine) as runner:
                samples = iterate_predictions(runner, build_test_dataloader(runner))
                for row, sample in zip(rows, samples, strict=False):
                    panels = draw_panels(sample, saved.metadata["classes"])
                    name = "prediction" if "prediction" in panels else "boxes"
                    panels[title.replace("_pascal", "")] = panels.pop(name)
                    row |= panels | row  # The first config's maps and ground truth stay.
        figure = Path(self.flags["work_dir"]) / "figure.jpg"
        save_panels(figure, [row for row in rows if row])
        return figure


def _get_score_name(metrics: dict[str, Any]) -> str:
    return "mAP" if "mAP" in metrics else "mIoU"


def format_paired_difference(folds: Sequence[dict], reference: Sequence[dict]) -> str:
    """Return the mean score difference with its 95% interval, or "" if the data differ."""
    if folds is reference or [x["data"] for x in folds] != [x["data"] for x in reference]:
        return ""
    name = _get_score_name(reference[0])
    if any(f"{name}_resamples" not in x for x in (*folds, *reference)):  # A custom metric.
        return ""
    difference, resamples = (
        np.mean([np.subtract(a[key], b[key]) for a, b in zip(folds, reference, strict=True)], 0)
        for key in (name, f"{name}_resamples")
    )
    return f"{difference:+.1f} ± {1.96 * resamples.std():.1f}"
