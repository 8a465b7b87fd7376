import sys
from unittest.mock import Mock

import pytest
import torch

from wsod_fss import compat
from wsod_fss.errors import InputError


def test_mmcvs_nms_works():
    from mmcv import ops

    boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 10, 10], [20, 20, 30, 30.0]])
    assert ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5)[1].tolist() == [1, 2]


def test_the_fallback_names_other_operators_and_yields_to_compiled_mmcv(monkeypatch):
    monkeypatch.delitem(sys.modules, "mmcv._ext", raising=False)
    monkeypatch.setattr(compat, "PathFinder", Mock(find_spec=Mock(return_value="compiled")))
    compat.install_mmcv_ops_fallback()
    assert "mmcv._ext" not in sys.modules
    compat.PathFinder.find_spec.return_value = None
    compat.install_mmcv_ops_fallback()
    with pytest.raises(InputError, match="roi_pool_forward needs compiled mmcv"):
        sys.modules.pop("mmcv._ext").roi_pool_forward()
