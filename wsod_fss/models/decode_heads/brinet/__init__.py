"""BriNet's modules (Yang et al., 2020)."""
