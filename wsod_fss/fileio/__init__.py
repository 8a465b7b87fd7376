"""Atomic writes, hashes, the disk cache and text decoding."""
