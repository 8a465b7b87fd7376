"""Backbones: each maps normalized images to feature maps, finest first."""
