"""Resumable prediction jobs and their output directories."""
