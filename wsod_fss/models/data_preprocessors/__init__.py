"""From collated samples to normalized batches."""
