#!/usr/bin/env python
"""The app's response times, through the requests that its page makes. Needs `[app]`."""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from wsod_fss.app.jobs import PROGRAM
from wsod_fss.images.discovery import find_images

SEEN_IMAGE_COUNT, LARGE_IMAGE_COUNT = 20, 10_000
POLL_INTERVAL_SECONDS = 0.1


@contextmanager
def start_app(directory: Path, *arguments: str) -> Iterator[Callable[..., Any]]:
    """Run the app with a new project, and yield a function that sends it a request."""
    options = ["--project", f"{directory}_project", "--device", "cpu", "--no-browser", *arguments]
    command, opener = [*PROGRAM, "app", str(directory), *options], build_opener(ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def send_request(path: str, body: dict | None = None, method: str | None = None) -> Any:
            data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
            request = Request(f"{origin}api/{path}?{query}", data, headers, method=method)
            with opener.open(request) as response:
                is_json = response.headers["Content-Type"] == "application/json"
                return json.load(response) if is_json else response.read()

        try:
            assert process.stdout
            origin, query = process.stdout.readline().strip().split("?")
            yield send_request
        finally:
            process.terminate()


def load_gallery(send_request: Callable[..., Any], versions: dict[int, str]) -> dict:
    """Return the state, after loading each thumbnail whose version is not in `versions`."""
    state = send_request("state")
    for item in state["items"]:
        if versions.get(item["index"]) != item["version"]:
            send_request(f"images/{item['index']}/thumbnail")
            versions[item["index"]] = item["version"]
    return state


def measure_opening(directory: Path) -> None:
    """Print the time from starting the process to the first image and page of thumbnails."""
    start = time.perf_counter()
    with start_app(directory) as send_request:
        startup_seconds = time.perf_counter() - start
        image_count = load_gallery(send_request, {})["image_count"]
        send_request("images/0/pixels")
        seconds = time.perf_counter() - start
        print(f"open {image_count} images: {seconds:.1f} s ({startup_seconds:.1f} s to the URL)")


def measure_updates(directory: Path, box: list[float], support_count: int, fast: bool) -> None:
    """Print the time from saving each support to the last result's thumbnail."""
    index, versions = 0, dict[int, str]()
    annotation = {"boxes": [{"name": "object", "xyxy": box}], "runs": [], "classes": []}
    with start_app(directory, *["--fast"] * fast) as send_request:
        for number in range(1, support_count + 1):
            start = time.perf_counter()
            send_request(f"images/{index}/annotation", annotation, "PUT")
            send_request("jobs/predict", {"task": "segment"})
            while (state := load_gallery(send_request, versions))["job"]["status"] == "running":
                time.sleep(POLL_INTERVAL_SECONDS)
            title = "first run, with model loading" if number == 1 else f"support {number}"
            print(f"{title}: {time.perf_counter() - start:.1f} s. {state['job']['message']}")
            # The next support is the least certain result that has objects.
            items = [x for x in state["items"] if x["counts"] and not x["is_annotated"]]
            if not items:
                raise SystemExit("No other image has objects to add as a support. Check --box.")
            index = items[0]["index"]
            annotation = send_request(f"images/{index}")["prediction"]


def copy_images(sources: list[Path], directory: Path, count: int) -> Path:
    """Fill `directory` with `count` images: copies of `sources`, then hard links to those."""
    directory.mkdir()
    for index in range(count):
        source_index = index % len(sources)
        path = directory / f"{index:05d}{sources[source_index].suffix}"
        if index == source_index:
            shutil.copyfile(sources[index], path)
        else:
            path.hardlink_to(path.with_stem(f"{source_index:05d}"))
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help=f"its first {SEEN_IMAGE_COUNT} are used")
    parser.add_argument(
        "--box", type=float, nargs=4, required=True, help="xyxy of an object in the first image"
    )
    parser.add_argument("--supports", type=int, default=3, help="the number of runs")
    parser.add_argument("--fast", action="store_true", help="start the app with --fast")
    args = parser.parse_args()
    paths = [image.path for image in find_images([args.images])[:SEEN_IMAGE_COUNT]]
    with tempfile.TemporaryDirectory() as root:
        measure_opening(copy_images(paths, Path(root, "large"), LARGE_IMAGE_COUNT))
        seen = copy_images(paths, Path(root, "seen"), len(paths))
        measure_updates(seen, args.box, args.supports, args.fast)
