"""Losses on tags and masks."""
