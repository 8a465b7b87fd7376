"""Writers of predictions in the formats of annotation tools and training frameworks."""

FORMATS = ("yolo", "voc", "labelme")
"""The optional formats of a job. Each is written to the directory of its name."""
