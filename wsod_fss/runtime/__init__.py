"""Devices, precisions, threads and memory."""
