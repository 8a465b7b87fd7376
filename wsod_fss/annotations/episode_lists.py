"""Lists of few-shot episodes: `support... query class` on each line, or HSNet's `query__class`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.text import read_lines


@dataclass(frozen=True)
class Episode:
    """Image ids and the 1-based class index. `supports` is empty if the list has none."""

    query: str
    supports: tuple[str, ...]
    label: int


def read_episode_list(path: Path) -> list[Episode]:
    """Read one episode from each line. All must have the same number of supports."""
    episodes: list[Episode] = []
    for number, line in read_lines(Path(path)):
        episode = _parse_episode(line)
        if episode is None:
            raise InputError(
                f'{path}, line {number}: "{line[:80]}" is not an episode. '
                'Write "support... query class" or "query__class", with 1-based class indices.'
            )
        if episodes and len(episode.supports) != len(episodes[0].supports):
            raise InputError(
                f"{path}, line {number}: {len(episode.supports)} supports, but the first episode "
                f"has {len(episodes[0].supports)}. Use the same number in every episode."
            )
        episodes.append(episode)
    if not episodes:
        raise InputError(f'{path}: no episodes. Write "support... query class" on each line.')
    return episodes


def write_episode_list(path: Path, episodes: Iterable[Episode]) -> None:
    """Write a file that `read_episode_list` reads as the same episodes."""
    lines = []
    for episode in episodes:
        ids = " ".join((*episode.supports, episode.query))
        line = f"{ids} {episode.label}" if episode.supports else f"{ids}__{episode.label:02d}"
        if "#" in line or _parse_episode(line) != episode:
            raise InputError(
                f'{path}: "{line}" would be parsed as another episode. '
                "Use image ids without spaces or #, and 1-based class indices."
            )
        lines.append(line + "\n")
    write_atomically(Path(path), "".join(lines))


def _parse_episode(line: str) -> Episode | None:
    fields = line.split()
    *ids, label = fields[0].rsplit("__", 1) if len(fields) == 1 else fields
    if not (ids and all(ids) and label.isdecimal() and int(label) >= 1):
        return None
    return Episode(query=ids[-1], supports=tuple(ids[:-1]), label=int(label))
