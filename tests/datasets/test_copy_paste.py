import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData

from wsod_fss.datasets.copy_paste import CopyPasteGenerator
from wsod_fss.datasets.transforms.loading import TransformedImage


@pytest.fixture(scope="module")
def generator(tmp_path_factory, save_image):
    """Image k is one color, which identifies its class k + 1."""
    directory, mask = tmp_path_factory.mktemp("images"), np.ones((1, 72, 84), bool)
    masks = torch.from_numpy(np.pad(mask, [(0, 0), (20, 20), (14, 14)]))
    images = []
    for index in range(5):
        pixels = np.full((24, 32, 3), 50 * (index + 1), np.uint8)
        images.append(TransformedImage(save_image(directory / f"{index}.png", pixels), (336, 448)))

    def load_instances(index):
        # The second instance has the class of another image's color, and a score too low to use.
        labels, scores = torch.tensor([index + 1, (index + 1) % 5 + 1]), torch.tensor([0.9, 0.1])
        return InstanceData(labels=labels, scores=scores, masks=masks.repeat(2, 1, 1))

    return CopyPasteGenerator(images, load_instances, size_divisor=14, seed=0)


@given(st.integers(0, 10_000))
def test_masks_and_boxes_lie_on_the_pasted_instances(generator, index):
    image, instances = generator(index)
    assert len(instances) >= 5
    for mask, label, box in zip(instances.masks, instances.labels, instances.bboxes, strict=True):
        assert np.median(image[1::3, 2::4][mask]) == pytest.approx(50 * label, abs=24)
        x1, y1, x2, y2 = (112 * box).round().int()
        assert mask[y1:y2, x1:x2].sum() > 0.8 * mask.sum()


def test_an_image_depends_only_on_its_index(generator):
    first, other, repeated = (generator(index)[0] for index in (1, 2, 1))
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)
