"""Running an inferencer over many images into an output directory."""

from wsod_fss.jobs.executor import label_photos

__all__ = ["label_photos"]
