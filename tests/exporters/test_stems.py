import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsod_fss.exporters.stems import assign_output_stems


@pytest.mark.parametrize(
    "stems",
    [
        {"a.jpg": "a", "x/a.jpg": "x/a", "v1.2.JPG": "v1.2", "x.y/bare": "x.y/bare"},
        {"a.jpg": "a.jpg", "a.png": "a.png", "b.png": "b"},
        {"A.jpg": "A.jpg", "a.png": "a.png"},
        {"a.jpg": "a.jpg", "a.png": "a.png", "a.jpg.png": "a.jpg.png"},
        {"a.JPG": "a.JPG", "a.jpg": "a.jpg~2"},
        {"\u00e9.jpg": "\u00e9.jpg", "e\u0301.png": "e\u0301.png"},
        {"a.jpg": "a.jpg", "a.png/b.jpg": "a.png/b"},
    ],
)
def test_extension_is_kept_only_on_collision(stems):
    assert assign_output_stems(list(stems)) == list(stems.values())


parts = st.sampled_from(["a", "A", "a.jpg", "a.jpg~2", "\u00e9", "e\u0301", "a.png/a", "é" * 125])
suffixes = st.sampled_from([".jpg", ".JPG", ".png"])


@given(st.lists(st.builds(str.__add__, parts, suffixes), unique=True, min_size=4))
def test_stems_are_unique_on_case_insensitive_file_systems(names):
    stems = assign_output_stems(names[:2])
    stems += assign_output_stems(names[2:], reserved_stems=stems)
    assert len({unicodedata.normalize("NFC", stem).lower() for stem in stems}) == len(names)
    assert all(len(f"{stem}.json".encode()) <= 255 for stem in stems)


def test_reserved_stems_are_not_reassigned():
    stems = assign_output_stems(["A.png", "b.png", "c.png"], reserved_stems=["a", "b", "b.png"])
    assert stems == ["A.png", "b.png~2", "c"]
