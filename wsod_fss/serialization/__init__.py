"""Model directories, checkpoints and their migrations."""
