"""Weakly supervised detectors."""
