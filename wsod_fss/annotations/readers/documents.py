"""Parsing of the XML and JSON containers."""

import json
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

from lxml import etree

from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_bytes, read_text


def parse_xml(path: Path) -> Any:
    """Return the root element of an XML file, decoded with the encoding that it declares."""
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        return etree.fromstring(read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        cause = " ".join(error.msg.split())
        raise InputError(
            f"{path}: malformed XML ({cause}). Repair it, or export it again as UTF-8."
        ) from None


def parse_compact_json(path: Path) -> Any:
    """Parse a JSON file, with each COCO polygon as an `array` instead of a list.

    Polygons are most of a COCO file, and an array takes 8 bytes a coordinate instead of 32.
    """
    text = read_text(path)
    try:
        return json.loads(text, object_hook=_compact_polygons)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Export it again.") from None


def _compact_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    if isinstance(polygons := entry.get("segmentation"), list):
        # Other layouts stay as they are, for the shape parser to read or reject.
        with suppress(OverflowError, TypeError):
            entry["segmentation"] = [array("d", polygon) for polygon in polygons]
    return entry
