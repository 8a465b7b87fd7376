"""Merging the predictions of test-time augmentation."""
