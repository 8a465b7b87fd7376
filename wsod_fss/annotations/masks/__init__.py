"""Readers of support masks."""
