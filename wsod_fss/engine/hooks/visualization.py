"""Drawing validation and test samples."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook

from wsod_fss.images.decoding import read_image
from wsod_fss.registry import HOOKS


@HOOKS.register_module()
class VisualizationHook(Hook):
    """With `draw`, visualizes each test sample and every `interval`-th validation batch.

    It takes the options that mmdet's and mmseg's `--show` and `--show-dir` set. Test figures are
    saved as `<test_out_dir>/<img_id>.jpg`, or else go to the visualizer's backends.
    """

    def __init__(
        self,
        draw: bool = False,
        interval: int = 50,
        test_out_dir: str | None = None,
        show: bool = False,
        wait_time: float = 0.0,
    ) -> None:
        self.draw, self.interval, self.test_out_dir = draw, interval, test_out_dir
        self.options = {"show": show, "wait_time": wait_time}

    def _after_iter(
        self, runner: Any, batch_idx: int, data_batch: Any, outputs: Any, mode: str
    ) -> None:
        if not self.draw or mode == "train" or (mode == "val" and batch_idx % self.interval):
            return
        for sample in outputs:
            name, out_file = str(sample.get("img_id", Path(sample.img_path).stem)), None
            if self.test_out_dir and mode == "test":
                out_file = str(Path(self.test_out_dir) / f"{name}.jpg")
            step = runner.iter if mode == "val" else 0
            image, title = read_image(sample.img_path), f"{mode}_{name.replace('/', '_')}"
            runner.visualizer.add_datasample(
                title, image, sample, out_file=out_file, step=step, **self.options
            )
