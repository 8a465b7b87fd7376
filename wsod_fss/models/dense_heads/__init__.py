"""Heads that predict at every feature location."""
