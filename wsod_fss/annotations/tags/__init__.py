"""Readers of image-level tags."""
