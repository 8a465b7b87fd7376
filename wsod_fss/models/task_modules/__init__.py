"""Parts without trainable parameters."""
