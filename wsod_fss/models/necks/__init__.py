"""Parts between the backbone and the heads."""
