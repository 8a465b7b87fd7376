import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsod_fss.annotations.episode_lists import Episode, read_episode_list, write_episode_list
from wsod_fss.errors import InputError

IDS = st.text("ab_/.09é", min_size=1, max_size=8)


@given(st.integers(0, 3), st.data())
def test_round_trip(tmp_path_factory, shot_count, data):
    episode = st.builds(Episode, IDS, st.tuples(*[IDS] * shot_count), st.integers(1, 1000))
    episodes = data.draw(st.lists(episode, min_size=1, max_size=4))
    path = tmp_path_factory.getbasetemp() / "episodes.txt"
    write_episode_list(path, episodes)
    assert read_episode_list(path) == episodes


def test_the_query_is_the_last_id(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff# fold 0\r\ns1\ts2  q 07 \r\n\r\n".encode())
    assert read_episode_list(tmp_path / "a.txt") == [Episode("q", ("s1", "s2"), 7)]


@pytest.mark.parametrize("line", ["a b cat", "a b 0", "a", "a b c 2", "__3"])
def test_invalid_lines_are_reported(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"a b 1\n{line}\n")
    with pytest.raises(InputError, match=r"a\.txt, line 2"):
        read_episode_list(tmp_path / "a.txt")


def test_ids_with_spaces_are_rejected(tmp_path):
    with pytest.raises(InputError, match="without spaces"):
        write_episode_list(tmp_path / "a.txt", [Episode("my dog", ("a",), 1)])


def test_hsnet_lines_have_no_supports(tmp_path):
    (tmp_path / "a.txt").write_text("2007_000033__01\n2007_000061__04\n")
    expected = [Episode("2007_000033", (), 1), Episode("2007_000061", (), 4)]
    assert read_episode_list(tmp_path / "a.txt") == expected
