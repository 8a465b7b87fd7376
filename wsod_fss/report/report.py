"""report.html: a static, paginated page that works offline."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from wsod_fss.fileio.hashing import hash_json
from wsod_fss.images.drawing import get_class_color
from wsod_fss.report.pages import TEMPLATES
from wsod_fss.report.supports import SupportPreview

PREVIEW_DIRECTORY = "report_files"


def get_preview_paths(image_name: str) -> tuple[str, str]:
    """Return the paths of an image's thumbnail and heatmaps, relative to the page."""
    stem = f"{PREVIEW_DIRECTORY}/{hash_json(image_name)}"
    return f"{stem}.jpg", f"{stem}-maps.jpg"


def format_report_html(
    names: Sequence[str],
    entries: Iterable[tuple[str, dict[str, Any]]],
    skipped: Sequence[str],
    support: SupportPreview | None = None,
) -> Iterator[str]:
    """Yield the page's text. `entries` pairs each image name with its `Preview.report_entry`."""
    return TEMPLATES.get_template("report.html").generate(
        classes=[
            {"name": name, "color": f"#{bytes(get_class_color(label)).hex()}"}
            for label, name in enumerate(names)
        ],
        images=(
            {"name": name, "files": get_preview_paths(name), **entry} for name, entry in entries
        ),
        skipped=skipped,
        support=support,
    )
