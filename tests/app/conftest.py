"""Generated images, a session over them, and a segmentor that finds the supports' colors."""

import time
from contextlib import closing

import cv2
import numpy as np
import pytest
from PIL import Image

from wsod_fss import apis
from wsod_fss.annotations.masks.supports import read_supports
from wsod_fss.app.access import AccessControl
from wsod_fss.app.project import Project
from wsod_fss.app.routes import create_flask_app
from wsod_fss.app.session import Session
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image
from wsod_fss.results import Instances, Segmentation

RED, BLUE = (220, 40, 40), (40, 60, 220)
OBJECTS = {
    "a.png": [(RED, (20, 30, 70, 80))],
    "b.png": [(RED, (10, 10, 50, 50)), (RED, (100, 60, 140, 100))],
    "c.png": [(BLUE, (40, 20, 120, 90))],
    "d.png": [],
    "e.png": [(RED, (60, 60, 80, 80)), (BLUE, (100, 10, 150, 50))],
}


class ColorSegmentor:
    """Labels the pixels of each class's median color. Its presence grows with their area."""

    def __init__(self, **options):
        self.options, self.self_check = options, {}

    def set_support(self, support, negative):
        supports = read_supports(support)
        self.names = supports.names
        self.colors = [
            np.median(np.vstack([s.image[s.labels == label] for s in supports.shots]), axis=0)
            for label in range(1, len(self.names) + 1)
        ]

    def stream(self, paths):
        for path in paths:
            try:
                yield self.segment_image(read_image(path))
            except InputError as error:
                yield error

    def segment_image(self, rgb):
        masks = np.stack([(rgb == color).all(axis=2) for color in self.colors])
        counts = [cv2.connectedComponents(mask.astype(np.uint8))[0] - 1 for mask in masks]
        labels = np.repeat(np.arange(len(masks)), counts)
        instances = Instances(rgb.shape[:2], None, np.ones(len(labels)), labels, [])
        presence = masks.any(axis=(1, 2)) * (0.5 + masks.mean(axis=(1, 2)))
        return Segmentation(
            self.names, rgb.shape[:2], presence, masks.astype(np.float32), instances=instances
        )


@pytest.fixture
def color_segmentor(monkeypatch):
    monkeypatch.setitem(vars(apis), "FewShotSegInferencer", ColorSegmentor)
    return ColorSegmentor


@pytest.fixture
def image_directory(tmp_path):
    """The `OBJECTS` as rectangles on gray images of 160 x 120 px."""
    directory = tmp_path / "images"
    directory.mkdir()
    for name, objects in OBJECTS.items():
        pixels = np.full((120, 160, 3), 128, np.uint8)
        for color, (x1, y1, x2, y2) in objects:
            pixels[y1:y2, x1:x2] = color
        Image.fromarray(pixels).save(directory / name)
    return directory


@pytest.fixture
def open_client(image_directory, tmp_path):
    """Return a function that starts a session, and returns a client that has its cookie."""
    sessions = []

    def close_sessions():
        while sessions:
            with closing(sessions[-1].project):
                sessions.pop().close()

    def start_session(directory=image_directory, fast=False):
        close_sessions()
        sessions.append(Session(Project(tmp_path / "project", directory), "cpu", "auto", fast))
        access = AccessControl(80)
        client = create_flask_app(sessions[0], access).test_client()
        client.get(f"/?token={access.token}").close()
        client.session, client.access = sessions[0], access
        return client

    yield start_session
    close_sessions()


@pytest.fixture(scope="session")
def wait_until():
    def poll_condition(condition, timeout_seconds=120):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return poll_condition
