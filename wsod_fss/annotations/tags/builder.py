"""Collecting the tags of any source into a `TagTable`."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wsod_fss.annotations.label_values import PRESENT, UNKNOWN
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import escape_unprintable, format_truncated_list, normalize_name
from wsod_fss.images.discovery import ImageFile

_UNSET, _MAX_DISTINCT_TAGS = UNKNOWN - 1, 2000
_NEGATIVE = re.compile(r"-?|none|nothing|_+background_+|no[ _-]?(finding|object|animal|defect)s?")
_POSSIBLY_NEGATIVE = re.compile(r"[\W_]*(empty|blank|background|negative)s?[\W_]*")


def get_tag_key(name: str) -> str:
    """Return a key that ignores case, character width, a final period and the ".0" of "1.0"."""
    key = normalize_name(unicodedata.normalize("NFKC", name)).casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key).rstrip(".")


class TagTableBuilder:
    """Collects the state of each image and class. Images are indices into `images`."""

    def __init__(self, images: Sequence[ImageFile], source: Path, negative_tags: list[str]) -> None:
        self.images, self.source = images, source
        self.is_listed, self.is_unknown = np.zeros((2, len(images)), bool)
        self._negative_keys = set(map(get_tag_key, negative_tags))
        self._notes: list[str] = []
        self._keys: dict[str, str] = {}
        self._states: dict[str, np.ndarray] = {}

    def register_class(self, name: str) -> str:
        """Return the key of a class, adding the class if it is new, or "" for a negative tag."""
        if name not in self._keys:
            key = get_tag_key(name)
            self._keys[name] = "" if _NEGATIVE.fullmatch(key) or key in self._negative_keys else key
            if self._keys[name] and key not in self._states:
                self._states[key] = np.full(len(self.images), _UNSET, np.int8)
            if len(self._states) > _MAX_DISTINCT_TAGS:
                raise InputError(f"{self.source}: over {_MAX_DISTINCT_TAGS} classes. Merge some.")
        return self._keys[name]

    def add_tag(self, image_indices: Any, key: str, state: int = PRESENT) -> None:
        """Set the state of an image or an array of images. Present > absent > unknown."""
        if key:
            self._states[key][image_indices] = np.maximum(self._states[key][image_indices], state)

    def add_note(self, message: str, items: Sequence[object]) -> None:
        """Add a note that lists `items`, unless there are none."""
        if items:
            self._notes.append(f"{self.source}: {message}: {format_truncated_list(items, 20)}.")

    def build_table(self, default_state: int) -> TagTable:
        """Return the tags of the listed images, with `default_state` where none was set."""
        keys = sorted(self._states)
        key = next(filter(_POSSIBLY_NEGATIVE.fullmatch, keys), "")
        if key and "none" not in self._negative_keys:
            raise InputError(
                f'{self.source}: "{key}" may be a class, or mark images without objects. Pass '
                f'--negative-tag "{key}", or --negative-tag none to keep it as a class.'
            )
        # The name is the shortest spelling, then the lowercase one, whatever the row order.
        spellings = sorted(self._keys, key=lambda s: (-len(normalize_name(s)), s.isascii(), s))
        names = {self._keys[s]: escape_unprintable(normalize_name(s)) for s in spellings}
        defaults = np.where(self.is_unknown, UNKNOWN, default_state).astype(np.int8)
        tags = np.array([self._states[k] for k in keys], np.int8).reshape(len(keys), len(defaults))
        tags = np.where(tags == _UNSET, defaults, tags).T[self.is_listed]
        images = [self.images[index] for index in np.flatnonzero(self.is_listed).tolist()]
        return TagTable([names[key] for key in keys], images, tags, self._notes)
