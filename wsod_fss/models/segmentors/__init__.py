"""Few-shot segmentors."""
