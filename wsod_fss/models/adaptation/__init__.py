"""Adapting a few-shot segmentor to its support, at test time."""
