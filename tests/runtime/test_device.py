import pytest
import torch

from wsod_fss.errors import InputError
from wsod_fss.runtime.device import choose_device, choose_precision, get_default_batch_size

CPU, MPS = torch.device("cpu"), torch.device("mps")


@pytest.mark.parametrize(
    ("has_instructions", "isa_limit", "expected"),
    [(True, "", "bf16"), (True, "AVX2", "fp32"), (False, "", "fp32")],
)
def test_bf16_is_not_chosen_where_it_would_be_emulated(
    has_instructions, isa_limit, expected, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa_limit)
    assert choose_precision("auto", CPU) == expected
    assert choose_precision("bf16", CPU) == "bf16"


def test_mps_runs_batches_in_fp32(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)
    assert choose_device("mps") == MPS
    assert (choose_precision("auto", MPS), get_default_batch_size(MPS)) == ("fp32", 16)


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_an_unusable_device_is_named_in_one_line(name):
    with pytest.raises(InputError, match=rf"\A--device {name} is not usable .*--device cpu\.\Z"):
        choose_device(name)


@pytest.mark.parametrize(("name", "message"), [("fp16", "needs a CUDA"), ("int8", "Unknown")])
def test_an_unusable_precision_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        choose_precision(name, CPU)
