"""Resolving the image names in tables and annotation files to image files."""

import difflib
import os
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from wsod_fss.errors import InputError
from wsod_fss.fileio.text import format_truncated_list, get_name_key, normalize_name
from wsod_fss.images.decoding import IMAGE_SUFFIXES
from wsod_fss.images.discovery import ImageFile


class ImageNameIndex:
    """Looks up images by name, allowing for the changes that spreadsheets and exporters make.

    Args:
        images: The image files. Lookups return indices into this sequence.
        root: The directory that the image names are relative to, for messages.
        all_images: A superset of `images`. `resolve_name` skips the names of the other images,
            which could otherwise match a similar name in `images`.
        skip_missing: Make `resolve_name` add an unmatched name to `missing_names`, not raise.
    """

    def __init__(
        self,
        images: Sequence[ImageFile],
        root: Path,
        all_images: Sequence[ImageFile] = (),
        skip_missing: bool = False,
    ) -> None:
        included = set(images)
        self.images = [*images, *(image for image in all_images if image not in included)]
        self.root, self.skip_missing, self._included_count = root, skip_missing, len(images)
        self.missing_names: list[str] = []
        self._by_name = {image.name: index for index, image in enumerate(self.images)}
        self._first_spellings: dict[int, str] = {}

    def find_matches(self, name: str) -> list[int]:
        """Return the indices of the closest matches: none, one, or several if it is ambiguous."""
        if name in self._by_name:
            return [self._by_name[name]]
        matches = self._find_path(name)
        if not matches and (decoded := _decode_url(name)) != name:
            matches = self._find_path(decoded)
        if not matches and (original := _remove_upload_prefix(_decode_url(name))):
            matches = self._find_path(original)
        return [index for index in matches if index < self._included_count] or matches[:1]

    def count_matched_images(self, names: Iterable[str]) -> int:
        """Return the number of distinct images that `names` match."""
        return len({matches[0] for matches in map(self.find_matches, set(names)) if matches})

    def select_name(self, entry: Any) -> str:
        """Return an `ImageAnnotation`'s first name that matches one image, or its file name."""
        matching = (name for name in entry.name_candidates if len(self.find_matches(name)) == 1)
        return next(matching, entry.file_name)

    def resolve_entry(self, entry: Any) -> int | None:
        """Return `resolve_name` for an `ImageAnnotation`."""
        return self.resolve_name(self.select_name(entry), entry.location)

    def resolve_name(self, name: str, location: str) -> int | None:
        """Return the index of the one image that matches `name`, or None if it is to be skipped.

        `location` is the prefix of the error message for a missing or ambiguous name.
        """
        matches, label = self.find_matches(name), f'"{normalize_name(name)}"'
        if len(matches) > 1:
            names = format_truncated_list([f'"{self.images[index].name}"' for index in matches])
            raise InputError(
                f"{location}: {label} matches {names}. Write the full name, or pass --exclude."
            )
        if not matches and self.skip_missing:
            self.missing_names.append(name)
            return None
        if not matches:
            raise InputError(
                f"{location}: image {label} not found under {self.root}/. "
                f"{self._format_suggestion(name)}Pass --skip-missing to ignore such entries."
            )
        if (index := matches[0]) >= self._included_count:
            return None
        first = self._first_spellings.setdefault(index, name)
        if first != name and _are_different_files(first, name):
            raise InputError(
                f'{location}: {label} and "{normalize_name(first)}" both match the image '
                f'"{self.images[index].name}". Add the missing image, or use one spelling.'
            )
        return index

    def _find_path(self, name: str) -> list[int]:
        key = _get_path_key(name)
        return (
            self._find_key(key, self._by_path)
            or self._find_key(_remove_suffix(key), self._by_stem)
            or self._find_key(_get_number_key(key), self._by_number)
        )

    def _find_key(self, key: str, lookup: dict[str, list[int]]) -> list[int]:
        if key in lookup:
            return lookup[key]
        # A longer path, such as an absolute one, must end with the image's full relative path.
        parts = key.split("/")
        for start in range(1, len(parts)):
            candidates = lookup.get("/".join(parts[start:]), [])
            depth = len(parts) - start - 1
            if matches := [i for i in candidates if self.images[i].name.count("/") == depth]:
                return matches
        return []

    @cached_property
    def _by_path(self) -> dict[str, list[int]]:
        return self._build_lookup(lambda key: key)

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        return self._build_lookup(_remove_suffix)

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        return self._build_lookup(_get_number_key)

    def _build_lookup(self, transform_key: Callable[[str], str]) -> dict[str, list[int]]:
        """Index the images by their full paths and, with lower priority, by path suffixes."""
        full_paths: dict[str, list[int]] = {}
        partial_paths: dict[str, list[int]] = {}
        for index, image in enumerate(self.images):
            key = transform_key(_get_path_key(image.name))
            full_paths.setdefault(key, []).append(index)
            while key := key.partition("/")[2]:
                partial_paths.setdefault(key, []).append(index)
        return partial_paths | full_paths

    def _format_suggestion(self, name: str) -> str:
        names = sorted(self._by_name)
        middle = bisect(names, name)  # Comparing with a million names would take minutes.
        neighbors = names[max(0, middle - 500) : middle + 500]
        similar = difflib.get_close_matches(name, neighbors, n=1, cutoff=0.75)
        return f'The most similar name is "{similar[0]}". ' if similar else ""


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends with an image file extension, in any letter case."""
    return _remove_suffix(name.lower()) != name.lower()


def _get_path_key(name: str) -> str:
    return get_name_key(name).replace("\\", "/").removeprefix("./").lstrip()


def _remove_suffix(key: str) -> str:
    stem, suffix = os.path.splitext(key)  # noqa: PTH122  A Path for each row is ten times slower.
    return stem if suffix in IMAGE_SUFFIXES else key


def _get_number_key(key: str) -> str:
    """Remove the extension and zero padding, as spreadsheets convert 000005 to 5 or 5.0."""
    return re.sub(r"(^|/)0*(\d+)(?:[.,]0+)?$", r"\1\2", _remove_suffix(key))


def _decode_url(name: str) -> str:
    """Percent-decode a URL without its query. Label Studio stores a local path in `?d=`."""
    path = name.replace("/?d=", "/").partition("?")[0] if "/" in name else name
    return unquote(path)


def _remove_upload_prefix(name: str) -> str | None:
    """Return the base name without Label Studio's 8-digit hex prefix, or None if it has none."""
    match = re.search(r"(?:^|[/\\])[0-9a-f]{8}-([^/\\]+)$", name)
    return match[1] if match else None


def _are_different_files(first: str, second: str) -> bool:
    """Return False if one name is only a more complete spelling of the other."""
    first, second = (_get_path_key(_decode_url(name)) for name in (first, second))
    if not (has_image_suffix(first) and has_image_suffix(second)):
        first, second = _get_number_key(first), _get_number_key(second)
    shorter, longer = sorted((f"/{first}", f"/{second}"), key=len)
    return not longer.endswith(shorter)
