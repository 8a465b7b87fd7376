"""The values of label maps and tags."""

# An 8-bit label map holds 0 for background, then the classes, then the ignore index.
IGNORE_INDEX = 255
MAX_CLASSES = IGNORE_INDEX - 1

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
