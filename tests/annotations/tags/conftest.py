import pytest

from wsod_fss.annotations.tags.reader import read_tags


@pytest.fixture(scope="session")
def write_files():
    """Write {relative path: text} under a directory. Reading tags decodes no image."""

    def write(root, contents):
        for name, content in contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(content, encoding="utf-8")
        return root

    return write


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, write_files):
    names = ["000005.jpg", "IMG_0031.jpg", "trip/café.png"]
    return write_files(tmp_path_factory.mktemp("tags") / "images", {name: name for name in names})


@pytest.fixture(scope="module")
def read_csv(image_directory):
    def read(text, root=image_directory, **options):
        path = root.parent / "tags.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_tags(root, path, **options)

    return read
