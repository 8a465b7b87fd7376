"""The parts of the few-shot segmentors."""
