"""Heads that classify boxes."""
