"""Running a saved model on images."""
