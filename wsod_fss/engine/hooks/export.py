"""Making checkpoints self-describing, and writing WORK/model."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import Hook

from wsod_fss.datasets.pipelines import build_pipeline
from wsod_fss.engine.run_state import (
    collect_run_settings,
    create_divergence_error,
    create_metadata,
    get_checkpoint_hook,
    get_model,
)
from wsod_fss.registry import HOOKS
from wsod_fss.serialization.saved_model import SavedModel
from wsod_fss.serialization.schema import validate_metadata


@HOOKS.register_module()
class ModelExportHook(Hook):
    """Saves the last weights as WORK/model: the EMA's with `EMAHook`, the best with `save_best`.

    It also adds the metadata to checkpoints, and removes all that needs unpickling from them.
    """

    priority = "HIGH"  # A model that could not be opened later is refused before any slow pass.

    def before_train(self, runner: Any) -> None:
        self.metadata = create_metadata(runner)
        self.settings = collect_run_settings(runner, self.metadata)
        if self.metadata["task"] != "mmdet":
            validate_metadata(self.metadata, Path(runner.cfg.filename or "the config"))
            for key in ("pipeline", "support_pipeline"):
                build_pipeline(self.metadata["preprocessing"].get(key) or [])

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        for name, weight in checkpoint["state_dict"].items():
            if not weight.isfinite().all():
                raise create_divergence_error(runner, f"the weight {name}")
        if hasattr(self, "metadata"):
            checkpoint["meta"].update(metadata=self.metadata, settings=self.settings)
        if hub := checkpoint.get("message_hub"):
            items = hub["runtime_info"].items()
            scalars = {k: v.item() if isinstance(v, np.generic) else v for k, v in items}
            plain = {k: v for k, v in scalars.items() if type(v) in (str, int, float, list)}
            hub.update(log_scalars={}, runtime_info=plain)

    def after_train(self, runner: Any) -> None:
        if is_main_process():
            directory = Path(runner.work_dir) / "model"
            SavedModel(directory, self.metadata, self._select_weights(runner)).write(directory)
            runner.logger.info(f"The model is in {directory}")
        barrier()

    def _select_weights(self, runner: Any) -> dict:
        hook = get_checkpoint_hook(runner)
        paths = [
            getattr(hook, "best_ckpt_path", None),
            *getattr(hook, "best_ckpt_path_dict", {}).values(),
        ]
        if best := next(filter(None, paths), None):
            runner.logger.info(f"save_best selects {Path(best).name}")
            return SavedModel.open(Path(hook.out_dir) / Path(best).name).weights
        checkpoint = {"meta": {}, "state_dict": get_model(runner).state_dict()}
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        return checkpoint["state_dict"]
