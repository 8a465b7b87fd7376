"""Figures of samples and metrics."""

from wsod_fss.visualization.visualizer import ResultVisualizer

__all__ = ["ResultVisualizer"]
