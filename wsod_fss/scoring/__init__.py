"""Scoring a predictions file against ground-truth files, without loading a model."""
