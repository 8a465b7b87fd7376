"""Packaging. The metadata is in pyproject.toml; this adds the configs and what openmim reads."""

from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.editable_wheel import editable_wheel

CONFIG_PACKAGES = ["wsod_fss.configs", "wsod_fss.configs._base_"]
DATA_PATTERNS = ["*.json", "*.safetensors", "*.md", "*.html", "*.css", "*.js", "py.typed"]
MIM_FILES = [".mim/model-index.yml", ".mim/tools/train.py", ".mim/tools/test.py"]


class EditableWheel(editable_wheel):
    """Lets openmim, which predates PEP 660, find the package of an editable install.

    It joins site-packages with the first line of top_level.txt, so that line is an absolute path.
    """

    def _ensure_dist_info(self) -> None:
        super()._ensure_dist_info()
        lines = f"{Path('wsod_fss').resolve()}\nwsod_fss\n"
        Path(self.dist_info_dir, "top_level.txt").write_text(lines, encoding="utf-8")


setup(
    packages=find_namespace_packages(include=["wsod_fss*"], exclude=["*__pycache__"])
    + CONFIG_PACKAGES,
    package_dir={"wsod_fss.configs": "configs"},
    package_data={"": DATA_PATTERNS, "wsod_fss": MIM_FILES},
    cmdclass={"editable_wheel": EditableWheel},
)
