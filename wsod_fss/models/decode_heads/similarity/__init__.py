"""BriNet's modules on similarities between frozen, self-supervised patch tokens."""
