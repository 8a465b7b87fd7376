import os
import pickle
from argparse import Namespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from wsod_fss.annotations.proposal_files import read_proposals
from wsod_fss.annotations.safe_pickle import load_arrays
from wsod_fss.errors import InputError

IDS, SIZES = ["000005", "2008_000007"], [(40, 100), (100, 40)]
BOXES = [np.array([[0, 0, 100, 40], [10, 5, 70, 30]]), np.array([[3, 4, 20, 90]])]
SCORES = [np.array([0.1, 0.9]), np.array([0.5])]
SORTED_BOXES = [boxes[::-1] for boxes in BOXES]
ZERO_BASED = [(boxes - [0, 0, 1, 1]).astype(np.uint16) for boxes in BOXES]
ONE_BASED = [boxes + 1.0 for boxes in ZERO_BASED]


def create_cell_array(items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


def assert_proposals(path, expected, **options):
    proposals = read_proposals(path, IDS, SIZES, **options)
    assert [boxes.tolist() for boxes in proposals] == [boxes.tolist() for boxes in expected]
    assert all(boxes.dtype == np.float32 for boxes in proposals)


def test_cell_arrays(tmp_path):
    path, swapped = tmp_path / "a.mat", [boxes[:, [1, 0, 3, 2]] for boxes in ONE_BASED]
    savemat(path, {"boxes": create_cell_array(swapped)})
    assert_proposals(path, BOXES)
    with pytest.raises(InputError, match="2 unnamed images"):
        read_proposals(path, IDS[:1], SIZES[:1])
    variables = {"boxes": swapped, "images": IDS, "boxScores": SCORES}
    savemat(path, {key: create_cell_array(value[::-1]) for key, value in variables.items()})
    assert_proposals(path, SORTED_BOXES)


def test_swapped_axes_are_detected(tmp_path):
    savemat(tmp_path / "a.mat", {"boxes": create_cell_array(ONE_BASED)})
    with pytest.raises(InputError, match=r'image 000005.*100 x 40.*layout to .*"xyxy1"'):
        assert_proposals(tmp_path / "a.mat", BOXES)
    assert_proposals(tmp_path / "a.mat", BOXES, layout="xyxy1")


def test_one_file_for_each_image(tmp_path):
    for name, zero_based, one_based, scores in zip(IDS, ZERO_BASED, ONE_BASED, SCORES, strict=True):
        (tmp_path / "benchmark" / name[:4]).mkdir(parents=True)
        struct = {"boxes": one_based, "scores": scores}
        savemat(tmp_path / "benchmark" / name[:4] / f"{name}.mat", {"proposals": struct})
        (tmp_path / "demo").mkdir(exist_ok=True)
        savemat(tmp_path / "demo" / f"{name}_boxes.mat", {"boxes": zero_based})
    assert_proposals(tmp_path / "benchmark", SORTED_BOXES)
    assert_proposals(tmp_path / "demo", BOXES)
    with pytest.raises(InputError, match=r"xyxy0 or xyxy1.*Set layout"):
        read_proposals(tmp_path / "demo", IDS[1:], SIZES[1:])
    with pytest.raises(InputError, match='no entries for image "9"'):
        read_proposals(tmp_path / "demo", ["9"], SIZES[1:])


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "content",
    [
        {"boxes": ZERO_BASED, "scores": SCORES, "indexes": [np.int64(5), 2008000007]},
        {"boxes": create_cell_array(ZERO_BASED), "scores": SCORES, "ids": np.array(IDS)},
        {"boxes": BOXES, "objectness_logits": SCORES, "ids": IDS, "bbox_mode": 0},
        {f"JPEGImages/{IDS[i]}.jpg": {"bboxes": BOXES[i], "scores": SCORES[i]} for i in (1, 0)},
        {f"{IDS[i]}.jpg": np.column_stack([BOXES[i], SCORES[i]]) for i in (1, 0)},
    ],
)
def test_pickles(tmp_path, content, protocol):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    assert_proposals(tmp_path / "a.pkl", SORTED_BOXES)


def test_mmdet_dump_from_numpy_1(tmp_path):
    fields = {"_data_fields": {"bboxes", "scores"}}
    dump = {IDS[i]: Namespace(bboxes=BOXES[i], scores=SCORES[i], **fields) for i in (0, 1)}
    # Protocol 2 names classes in plain text, which avoids importing MMEngine here.
    content = pickle.dumps(dump, 2).replace(
        b"argparse\nNamespace", b"mmengine.structures.instance_data\nInstanceData"
    )
    (tmp_path / "a.pkl").write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    assert_proposals(tmp_path / "a.pkl", SORTED_BOXES)


def test_pickles_cannot_run_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"boxes": DirectoryCreator()}))
    with pytest.raises(InputError, match=r"would run .*mkdir"):
        load_arrays(tmp_path / "a.pkl")
    assert not (tmp_path / "created").exists()


@given(st.sampled_from(["pkl", "mat"]), st.floats(0, 0.95))
def test_truncated_files_are_rejected(tmp_path_factory, suffix, ratio):
    path = tmp_path_factory.getbasetemp() / f"truncated.{suffix}"
    if suffix == "mat":
        savemat(path, {"boxes": create_cell_array([boxes[:, [1, 0, 3, 2]] for boxes in ONE_BASED])})
    else:
        path.write_bytes(pickle.dumps({"boxes": BOXES, "ids": IDS}))
    path.write_bytes(path.read_bytes()[: int(ratio * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        read_proposals(path, IDS, SIZES)
