import pytest

from wsod_fss.errors import InputError
from wsod_fss.images.discovery import find_images


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def find_names(*inputs, **options):
    return [image.name for image in find_images(inputs, **options)]


def test_each_visible_image_is_listed_once(tmp_path):
    create_files(tmp_path, "b.JPG", "a.png", "a.jpg", "é x/c.tiff", "notes.txt", "out/m.png")
    create_files(tmp_path, ".a.jpg", ".cache/d.jpg", "__MACOSX/e.jpg")
    (tmp_path / "é x" / "loop").symlink_to(tmp_path)
    images = find_images([tmp_path, tmp_path / "a.jpg", tmp_path / "é x"], [tmp_path / "out"])
    assert [image.name for image in images] == ["a.jpg", "a.png", "b.JPG", "é x/c.tiff"]
    assert all(image.path == tmp_path / image.name for image in images)


def test_only_colliding_inputs_get_prefixes(tmp_path):
    create_files(tmp_path, "x/day/1.jpg", "y/day/1.jpg", "z/1.jpg", "w/2.jpg")
    inputs = [tmp_path / name for name in ("x/day", "y/day", "z/1.jpg", "w")]
    assert find_names(*inputs) == ["2.jpg", "x/day/1.jpg", "y/day/1.jpg", "z/1.jpg"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.png"], ["a.jpg", "x/masks/c[1].jpg"]),
        (["b.*"], ["a.jpg", "a.png", "x/masks/c[1].jpg"]),
        (["masks/"], ["a.jpg", "a.png", "x/b.PNG"]),
        (["./x/masks/*", "**/a.png"], ["a.jpg", "x/b.PNG"]),
        (["c[1].jpg"], ["a.jpg", "a.png", "x/b.PNG"]),
    ],
)
def test_exclude_patterns(tmp_path, patterns, expected):
    create_files(tmp_path, "a.jpg", "a.png", "x/b.PNG", "x/masks/c[1].jpg")
    assert find_names(tmp_path, exclude_patterns=patterns) == expected


def test_directory_aliases_are_listed_on_request_and_loops_end(tmp_path):
    create_files(tmp_path, "images/gull/a.jpg", "outside.jpg")
    root = tmp_path / "images"
    (root / "bird").symlink_to("gull")
    (root / "gull/parent").symlink_to("..")
    (root / "gull/grandparent").symlink_to("../..")
    assert find_names(root) == ["gull/a.jpg"]
    assert find_names(root, list_aliases=True) == ["bird/a.jpg", "gull/a.jpg"]


def test_self_referential_symlinks_do_not_stop_the_search(tmp_path):
    create_files(tmp_path, "a.jpg")
    for name in ("loop", "loop.jpg"):
        (tmp_path / name).symlink_to(name)
    assert find_names(tmp_path) == ["a.jpg", "loop.jpg"]
    assert find_names(tmp_path / "a.jpg", tmp_path / "loop.jpg") == ["a.jpg", "loop.jpg"]


def test_empty_results_name_their_cause(tmp_path):
    with pytest.raises(InputError, match="no images found"):
        find_images([tmp_path])
    with pytest.raises(InputError, match="no such file or directory"):
        find_images([tmp_path / "missing"])
    (tmp_path / "drive").symlink_to("unmounted")
    with pytest.raises(InputError, match="target is missing"):
        find_images([tmp_path / "drive"])
    create_files(tmp_path, "a.jpg")
    with pytest.raises(InputError, match=r"--exclude \*\.jpg matches all"):
        find_images([tmp_path], exclude_patterns=["*.jpg"])
