"""Parsers of argument values."""

from argparse import ArgumentTypeError
from contextlib import suppress
from pathlib import Path

from wsod_fss.exporters import FORMATS


def parse_path(text: str) -> Path:
    """Parse a non-empty path, expanding `~`."""
    if not text:  # An unset shell variable would otherwise mean the current directory.
        raise ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f'"{text}" is not an integer of at least 1')
    return int(text)


def parse_port(text: str) -> int:
    """Parse a TCP port number; 0 lets the operating system choose one."""
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f'"{text}" is not a port number from 0 to 65535')
    return int(text)


def parse_score(text: str) -> float:
    """Parse a number in [0, 1]."""
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f'"{text}" is not a number from 0 to 1')


def parse_formats(text: str) -> list[str]:
    """Parse a comma-separated list of export formats."""
    names = [name.strip() for name in text.lower().split(",")]
    if not set(names) <= set(FORMATS):
        raise ArgumentTypeError(f'"{text}" is not among {", ".join(FORMATS)}')
    return names
