"""The state of a running app: its project, its predictions and its background job."""

from collections.abc import Sequence
from threading import RLock
from typing import Any

from wsod_fss import apis
from wsod_fss.app import jobs
from wsod_fss.app.commands import (
    build_export_arguments,
    build_fit_arguments,
    list_supports,
    require_model,
    require_supports,
)
from wsod_fss.app.images import ImageCollection
from wsod_fss.app.jobs import Job, JobRunner, format_command
from wsod_fss.app.predictions import PredictionSet, predict_images
from wsod_fss.app.project import Project, Task
from wsod_fss.errors import InputError


class Session:
    """Starts the jobs of `project`. A thread holds `lock` while it uses the project."""

    def __init__(
        self, project: Project, device: str | None, precision: str, fast: bool = False
    ) -> None:
        self.project, self.lock, self.runner = project, RLock(), JobRunner()
        self.results: dict[Task, PredictionSet] = {
            "segment": PredictionSet(),
            "detect": PredictionSet(),
        }
        self._inferencer_options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "fast": fast,
        }
        self._device_arguments = ["--device", device] if device else []
        self._device_arguments += ["--precision", precision] if precision != "auto" else []
        self._segmentor: Any = None

    @property
    def images(self) -> ImageCollection:
        """The project's images. Raises `InputError` if no directory is open."""
        if not self.project.images:
            raise InputError("no image directory is open. Open one first.")
        return self.project.images

    def close(self) -> None:
        """Cancel the running job, and wait until it stops."""
        self.runner.close()

    def discard_predictions(self, class_name: str) -> None:
        """Discard the predictions of a model that has the class `class_name`."""
        for task, results in self.results.items():
            if class_name in results.classes:
                self.results[task] = PredictionSet()

    def compute_version(self, task: Task) -> str:
        """Return the `PredictionSet.version` that a run would have now."""
        if task == "segment":
            return list_supports(self.project, self.images).compute_hash()
        return str(self.project.find_latest_model())

    def start_prediction(self, task: Task, first_indices: Sequence[int] = ()) -> None:
        """Predict on every image, beginning with those at `first_indices`."""
        self.runner.start_job(Job(task), lambda job: self._predict(job, task, first_indices))

    def get_fit_arguments(self, epochs: int | None, fine_tune: bool) -> list[str]:
        """Return the `wsod-fss` arguments that `start_fit` would run."""
        arguments = build_fit_arguments(self.project, self.images, epochs, fine_tune)
        return arguments + self._device_arguments

    def start_fit(self, arguments: list[str]) -> None:
        """Train a detector, then predict with it."""

        def fit_and_predict(job: Job) -> str:
            jobs.run_command(job, arguments)
            job.kind = "detect"  # The model is saved, so another job may replace this one.
            return self._predict(job, "detect", ())

        self.runner.start_job(Job("fit", command=format_command(arguments)), fit_and_predict)

    def get_export_arguments(self, task: Task, formats: Sequence[str]) -> list[str]:
        """Return the `wsod-fss` arguments that `start_export` would run."""
        options = self._device_arguments + ["--fast"] * self._inferencer_options["fast"]
        return build_export_arguments(self.project, self.images, task, formats, options)

    def start_export(self, arguments: list[str]) -> None:
        """Label every image into the project's export directory."""

        def export(job: Job) -> str:
            jobs.run_command(job, arguments)
            message = f"Saved in {arguments[-1]}."
            has_skipped = any(line.startswith("skipped: ") for line in job.log)
            return f"{message} The log names skipped images." if has_skipped else message

        self.runner.start_job(Job("export", command=format_command(arguments)), export)

    def _predict(self, job: Job, task: Task, first_indices: Sequence[int]) -> str:
        job.report_progress("Loading the model")
        if task == "segment":
            inferencer, results = self._prepare_segmentor(job)
        else:
            model = require_model(self.project)
            inferencer = apis.WeakDetInferencer(model, **self._inferencer_options)
            results = PredictionSet(str(model), inferencer.names)
        job.raise_if_canceled()
        previous, all_indices = self.results[task], range(len(self.images.names))
        was_canceled = len(previous.predictions) + len(previous.errors) < len(all_indices)
        if was_canceled and previous.version == results.version:
            results.predictions |= previous.predictions
        # The most recent images are the likeliest to be in the segmentor's feature cache.
        order = dict.fromkeys([*first_indices, *reversed(previous.predictions), *all_indices])
        indices = [i for i in order if i in all_indices and i not in results.predictions]
        self.results[task] = results
        return predict_images(job, inferencer, self.images, indices, results)

    def _prepare_segmentor(self, job: Job) -> tuple[Any, PredictionSet]:
        if self._segmentor is None:
            self._segmentor = apis.FewShotSegInferencer(
                instances=True, cache_features=True, **self._inferencer_options
            )
        job.raise_if_canceled()
        job.report_progress("Adapting to the supports")
        with self.lock:
            supports = require_supports(self.project, self.images)
            version = supports.compute_hash()
        self._segmentor.set_support(supports.shots, negative=supports.negatives)
        self_check = {name: float(iou) for name, iou in self._segmentor.self_check.items()}
        return self._segmentor, PredictionSet(version, self._segmentor.names, self_check)
