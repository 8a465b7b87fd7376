"""Reading text and JSON input files, and normalizing names."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wsod_fss.errors import InputError


def read_bytes(path: Path) -> bytes:
    """Read a file. Raise `InputError`, with the path and the cause, if it is unreadable."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read ({error.strerror}). Check the path.") from None


def read_text(path: Path) -> str:
    """Read UTF-8 or UTF-16 text. Legacy code pages are refused, as a file does not declare one."""
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise _create_encoding_error(path, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:
        raise _create_encoding_error(path, text.count("\n", 0, text.index("\0")) + 1)
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the (1-based number, text) of each line, without blank lines and # comments."""
    lines = (line.partition("#")[0].strip() for line in read_text(path).splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raise `InputError` if it is unreadable or malformed."""
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Export it again.") from None


def normalize_name(name: str) -> str:
    """Convert a name to Unicode NFC, and trim and collapse its whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").split())


def get_name_key(name: str) -> str:
    """Return a comparison key that ignores case and whitespace: "Cat" equals "cat "."""
    return normalize_name(name).casefold()


def escape_unprintable(text: str) -> str:
    r"""Escape control characters and undecodable file name bytes: b"caf\xe9" gives `caf\xe9`."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]",
        lambda match: ascii(match[0])[1:-1].replace(r"\udc", r"\x"),
        text,
    )


def format_truncated_list(names: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` for a message, and count the rest."""
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + remainder


def _create_encoding_error(path: Path, line_number: int) -> InputError:
    return InputError(
        f"{path}, line {line_number}: not UTF-8 text. "
        'Save it as UTF-8 (in Excel, "CSV UTF-8" or xlsx).'
    )
