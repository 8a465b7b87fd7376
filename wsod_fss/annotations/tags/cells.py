"""Parsing table cells: flags and lists of tags."""

import json
import re
from collections import Counter
from contextlib import suppress

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.annotations.tags.builder import get_tag_key

# Spreadsheets save TRUE and FALSE in the user's language.
_TRUE = "1 true t yes y present x ✓ ✔ wahr ja vrai oui verdadero verdadeiro vero waar sí истина"
_FALSE = "0 false f no n absent falsch nein faux non falso onwaar nee ложь"
_MISSING = "? unknown na n/a <na> nan null #n/a #nv #ref! #value! #name? #div/0!"
FLAG_STATES = dict.fromkeys(_TRUE.split(), PRESENT) | dict.fromkeys(_FALSE.split(), ABSENT)
FLAG_STATES |= dict.fromkeys(["", *_MISSING.split()], UNKNOWN)
SEPARATORS = re.compile(r"[,;|\t\r\n、\uff0c\uff1b]")
NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


def parse_flags(cells: list[str]) -> dict[str, int | None]:
    """Map each distinct cell to its state, or to None if it is not a flag."""
    keys = {cell: get_tag_key(cell) for cell in set(cells)}
    keys |= {c: f"{float(c.replace(',', '.')):zg}" for c in keys if NUMBER.fullmatch(c)}
    # Next to another spelling of "present", an x may mean "absent".
    is_x_ambiguous = PRESENT in map(FLAG_STATES.get, set(keys.values()) - {"x"})
    return {c: None if is_x_ambiguous and k == "x" else FLAG_STATES.get(k) for c, k in keys.items()}


def infer_column_type(cells: list[str]) -> str:
    """Return "text" if most known cells are text, else "flag" if one is a flag, else "number"."""
    states = parse_flags(cells)
    types = {c: "number" if NUMBER.fullmatch(c) else "text" for c in states if states[c] is None}
    counts = Counter(types.get(cell, "flag") for cell in cells if states[cell] != UNKNOWN)
    return "text" if 2 * counts["text"] > counts.total() else "flag" if counts["flag"] else "number"


def split_tags(cell: str, separator: str | None) -> list[str] | None:
    """Split a text, a Python or JSON list, or Label Studio's JSON. Return None for other JSON."""
    if re.match(r"""\[\s*["{]|\{\s*["'].*["']\s*:""", cell):
        with suppress(RecursionError, TypeError, ValueError):
            content, tags = json.loads(cell), list[str]()
            for item in content if isinstance(content, list) else [content]:
                if isinstance(item, dict):
                    (item,) = (item[key] for key in item if key.endswith(("choices", "labels")))
                tags += map(str.strip, item if isinstance(item, list) else [item])
            return tags
        return None
    cell = cell[1:-1] if re.fullmatch(r"\[[^\]]*\]|\{[^}]*\}|\('.*',?\)", cell) else cell
    parts = cell.split(separator) if separator else SEPARATORS.split(cell)
    return list(filter(None, (part.strip().strip("'\"\u2018\u2019\u201c\u201d") for part in parts)))


def infer_space_separator(cells: list[str]) -> bool | None:
    """Return True for cells like "cat dog", False for "traffic light", and None if ambiguous."""
    phrases = {tuple(get_tag_key(cell).split()) for cell in set(cells)}
    single_words = {phrase[0] for phrase in phrases if len(phrase) == 1}
    word_counts = Counter(word for phrase in phrases for word in set(phrase))
    phrases = {phrase for phrase in phrases if len(phrase) > 1}
    if any(are_lists := [single_words.issuperset(phrase) for phrase in phrases]):
        return all(are_lists) or None
    recombined_count = sum(all(word_counts[word] > 1 for word in phrase) for phrase in phrases)
    return None if phrases and 2 * recombined_count >= len(phrases) else False
