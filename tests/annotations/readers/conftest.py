import json

import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text, bytes or a dict (as JSON) to a path under `tmp_path`."""

    def write_content(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content
