"""Reading tags from the list columns and flag columns of a table."""

from collections import defaultdict

import numpy as np

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.annotations.tags import cells
from wsod_fss.annotations.tags.builder import TagTableBuilder, get_tag_key
from wsod_fss.annotations.tags.columns import ANNOTATOR_TITLE, STATE_TITLE, select_tag_columns
from wsod_fss.annotations.tags.layout import Column, get_title_key, read_columns
from wsod_fss.errors import InputError
from wsod_fss.images.name_index import ImageNameIndex


class TagTableReader:
    """Reads the table at `builder.source` into `builder`."""

    def __init__(self, builder: TagTableBuilder, index: ImageNameIndex, image_column: str) -> None:
        self.builder, self.path = builder, builder.source
        self.row_numbers, self.images, self.columns = read_columns(builder, index, image_column)
        builder.is_listed[self.images] = True

    def read_tags(self, tag_columns: list[str], separator: str | None) -> None:
        """Read `tag_columns`, or the columns that `select_tag_columns` finds if it is empty."""
        lists, flags = select_tag_columns(self.path, self.columns, tag_columns)
        unused = [column for column in self.columns if column not in lists + flags]
        self.builder.add_note("these columns were not read as tags", unused)
        tags, statements = self._parse_lists(lists, separator), defaultdict(list)
        for column in flags:
            states = self._parse_flags(column)
            if lists and STATE_TITLE.fullmatch(get_title_key(column.title)):
                for key in set[str]().union(*filter(None, set(tags))):
                    rows = np.flatnonzero([key in (keys or ()) for keys in tags])
                    statements[key].append((rows, states[rows]))
                tags = []
            else:
                key = self.builder.register_class(column.title)
                statements[key].append((np.arange(len(states)), states))
        self._add_lists(tags)
        images, negative_columns = np.array(self.images), statements.pop("", [])
        for key, parts in statements.items():
            rows, states = map(np.concatenate, zip(*parts, strict=True))
            present, absent = rows[states == PRESENT], rows[states == ABSENT]
            _, first, second = np.intersect1d(images[present], images[absent], return_indices=True)
            if len(first):
                raise self._create_conflict_error(present[first[0]], absent[second[0]])
            for state in (UNKNOWN, ABSENT, PRESENT):
                self.builder.add_tag(images[rows[states == state]], key, state)
            for rows, states in negative_columns:
                self.builder.add_tag(images[rows[states == PRESENT]], key, ABSENT)

    def _parse_flags(self, column: Column) -> np.ndarray:
        states = list(map(cells.parse_flags(column.cells).get, column.cells))
        if None in states:
            problem = "is not 1 (present), 0 (absent) or empty (unknown)"
            raise self._create_cell_error(column, states.index(None), problem)
        if ABSENT not in states and UNKNOWN in states:
            self.builder.add_note("empty cells are unknown, and no cell is 0 (absent) in", [column])
        return np.array(states, np.int8)

    def _parse_lists(self, columns: list[Column], separator: str | None) -> list[frozenset | None]:
        """Return the class keys of each row, or None for a row with only missing values."""
        texts = list({cell for column in columns for cell in column.cells})
        if not separator and len(columns) == 1 and not any(map(cells.SEPARATORS.search, texts)):
            if (is_space := cells.infer_space_separator(texts)) is None:
                raise InputError(
                    f"{self.path}, column {columns[0]}: spaces may or may not separate tags. Pass "
                    '--tag-separator " " to split at spaces, or --tag-separator ";" to keep them.'
                )
            separator = " " if is_space else None
        parsed: dict[tuple[str, ...], frozenset | None] = {}
        for row, values in enumerate(rows := list(zip(*(c.cells for c in columns), strict=True))):
            if values not in parsed:
                parts = [cells.split_tags(cell, separator) for cell in values]
                if None in parts:
                    raise self._create_cell_error(columns[parts.index(None)], row, "is JSON")
                names = [name for part in parts for name in part or ()]
                known = [n for n in names if cells.FLAG_STATES.get(get_tag_key(n)) != UNKNOWN]
                keys = frozenset(map(self.builder.register_class, known)) - {""}
                parsed[values] = keys if known or not names else None
        return [parsed[values] for values in rows]

    def _add_lists(self, tags: list[frozenset | None]) -> None:
        """One annotator's rows of one tag each are merged. Other repeated rows must be equal."""
        annotators = [c for c in self.columns if ANNOTATOR_TITLE.fullmatch(get_title_key(c.title))]
        groups: dict[tuple, tuple[int, frozenset]] = {}
        for row, keys in enumerate(tags):
            if keys is not None:
                group = (self.images[row], *(column.cells[row] for column in annotators))
                first, merged = groups.get(group, (row, keys))
                if keys != tags[first] and not len(keys) == len(tags[first] or ()) == 1:
                    raise self._create_conflict_error(first, row)
                groups[group] = first, merged | keys
        by_image: dict[int, tuple[int, frozenset]] = {}
        for (image, *_), (row, merged) in groups.items():
            if by_image.setdefault(image, (row, merged))[1] != merged:
                raise self._create_conflict_error(by_image[image][0], row)
            for key in merged:
                self.builder.add_tag(image, key)
        self.builder.is_unknown[list(set(self.images[: len(tags)]) - set(by_image))] = True

    def _create_cell_error(self, column: Column, row: int, problem: str) -> InputError:
        location = f"{self.path}, row {self.row_numbers[row]}, column {column}"
        remedy = "Correct it, or select other columns with --tag-column"
        return InputError(f"{location}: {column.cells[row][:60]!r} {problem}. {remedy}.")

    def _create_conflict_error(self, *rows: int) -> InputError:
        numbers = " and ".join(f"row {self.row_numbers[row]}" for row in sorted(rows))
        name = self.builder.images[self.images[rows[0]]].name
        return InputError(f'{self.path}: {numbers} give different tags for "{name}". Remove one.')
