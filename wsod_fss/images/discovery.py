"""Finding image files under the input paths."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from wsod_fss.errors import InputError
from wsod_fss.images.decoding import IMAGE_SUFFIXES

_SYSTEM_DIRECTORY_NAMES = frozenset(
    {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


@dataclass(frozen=True)
class ImageFile:
    """An image file. `name` is its POSIX path relative to its input, unique across all inputs."""

    path: Path
    name: str


def find_images(
    inputs: Sequence[str | os.PathLike],
    exclude: Sequence[Path] = (),
    exclude_patterns: Sequence[str] = (),
    *,
    list_aliases: bool = False,
) -> list[ImageFile]:
    """List the given files and every image under the given directories, sorted by name.

    Args:
        inputs: Image files, and directories to search recursively.
        exclude: Files and directories to omit.
        exclude_patterns: Case-insensitive globs. An image is omitted if one matches its path
            relative to its input, its base name, or one of its parent directories there.
        list_aliases: List a directory under every symlink that leads to it, instead of once.
            Symlink loops end in both modes.
    """
    walker = _DirectoryWalker(exclude, exclude_patterns, list_aliases)
    groups: list[tuple[tuple[str, ...], list[ImageFile]]] = []
    for path in map(Path, inputs):
        if not os.path.lexists(path):
            raise InputError(f"{path}: no such file or directory. Check the path.")
        if _is_directory(path):
            groups.append((resolve_path(path).parts[1:], list(walker.walk(path))))
        elif path.suffix.lower() not in IMAGE_SUFFIXES and not os.path.exists(path):  # noqa: PTH110
            raise InputError(f"{path}: the symlink's target is missing. Mount or restore it.")
        elif walker.accept_file(resolve_path(path.parent), path.name):
            groups.append((resolve_path(path.parent).parts[1:], [ImageFile(path, path.name)]))
    images = _disambiguate_names(groups)
    if not images:
        remedy = "Give JPEG, PNG, WebP, TIFF, BMP or HEIC files, or a directory that contains some."
        if walker.excluded_count:
            remedy = f"--exclude {' '.join(exclude_patterns)} matches all of them."
        raise InputError(f"{', '.join(map(str, inputs)) or 'inputs'}: no images found. {remedy}")
    return sorted(images, key=lambda image: image.name)


def is_hidden(name: str) -> bool:
    """Whether a file or directory name is hidden or belongs to the operating system."""
    return name.startswith(".") or name in _SYSTEM_DIRECTORY_NAMES


def matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    """Whether a glob matches the relative POSIX path `name`, a parent path or one component."""
    parts = name.casefold().split("/")
    candidates = {*parts, *("/".join(parts[:end]) for end in range(2, len(parts) + 1))}
    for pattern in patterns:
        glob = pattern.casefold().replace(os.sep, "/").removeprefix("./").rstrip("/")
        globs = {glob, glob.removeprefix("**/")}
        if glob in candidates or any(fnmatchcase(c, g) for c in candidates for g in globs):
            return True
    return False


def resolve_path(path: Path) -> Path:
    """Resolve symlinks. Unlike `Path.resolve`, this does not raise on a symlink loop."""
    return Path(os.path.realpath(path))


def _is_directory(path: str | os.PathLike) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises on an inaccessible link target.


class _DirectoryWalker:
    """Recursive listing that follows symlinks and tracks visited paths across inputs."""

    def __init__(
        self, exclude: Sequence[Path], exclude_patterns: Sequence[str], list_aliases: bool
    ) -> None:
        self.excluded_count = 0
        self._excluded_paths = {resolve_path(Path(path)) for path in exclude}
        self._patterns = exclude_patterns
        self._list_aliases = list_aliases
        self._visited: set[Path] = set()

    def accept_file(self, real_directory: Path, name: str) -> bool:
        """Mark a file as visited, unless it is excluded or a duplicate."""
        # File symlinks are not resolved: an image linked into two class directories has both tags.
        path = real_directory / name.rpartition("/")[2]
        if self._patterns and matches_any_pattern(name, self._patterns):
            self.excluded_count += 1
            return False
        return self._visit(path)

    def walk(
        self, directory: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()
    ) -> Iterator[ImageFile]:
        """Yield the images under `directory`, with `prefix` before each relative name."""
        real_directory = resolve_path(directory)
        self._visited.add(real_directory)
        ancestors = (*ancestors, real_directory)
        try:
            # Symlinks sort last, so that a directory keeps its own name and not an alias.
            entries = sorted(os.scandir(directory), key=lambda e: (e.is_symlink(), e.name))
        except OSError as error:
            raise InputError(
                f"{directory}: cannot list the directory ({error.strerror}). Check its permissions."
            ) from None
        for entry in entries:
            if is_hidden(entry.name):
                continue
            path, name = directory / entry.name, prefix + entry.name
            if not (_is_directory(path) if entry.is_symlink() else entry.is_dir()):
                if path.suffix.lower() in IMAGE_SUFFIXES and self.accept_file(real_directory, name):
                    yield ImageFile(path, name)
            elif matches_any_pattern(name, self._patterns):
                self.excluded_count += 1
            else:
                target = resolve_path(path)
                is_loop = entry.is_symlink() and any(a.is_relative_to(target) for a in ancestors)
                if not is_loop and self._visit(target):
                    yield from self.walk(path, f"{name}/", ancestors)

    def _visit(self, path: Path) -> bool:
        if path in self._excluded_paths or (path in self._visited and not self._list_aliases):
            return False
        self._visited.add(path)
        return True


def _disambiguate_names(groups: list[tuple[tuple[str, ...], list[ImageFile]]]) -> list[ImageFile]:
    """Prefix the names of colliding inputs with parent directories until they are unique."""
    depths = [0] * len(groups)
    while True:
        by_name: dict[str, list[tuple[int, Path]]] = defaultdict(list)
        for index, (parents, images) in enumerate(groups):
            prefix = "".join(f"{part}/" for part in parents[len(parents) - depths[index] :])
            for image in images:
                by_name[prefix + image.name].append((index, image.path))
        colliding = {index for uses in by_name.values() if len(uses) > 1 for index, _ in uses}
        extendable = [index for index in colliding if depths[index] < len(groups[index][0])]
        if not extendable:
            return [ImageFile(path, name) for name, uses in by_name.items() for _, path in uses]
        for index in extendable:
            depths[index] += 1
