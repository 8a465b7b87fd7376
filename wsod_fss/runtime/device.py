"""Choosing a device and a precision."""

import os
from contextlib import AbstractContextManager

import torch

from wsod_fss.errors import InputError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device once it is known to work; by default CUDA, else the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"--device {name} is not usable ({cause}). Try --device cpu.") from error
    return device


def cpu_supports_bf16() -> bool:
    """Whether the CPU has bf16 instructions and oneDNN may use them. Emulation is slower."""
    limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or "ALL").upper()
    is_allowed = limit in ("ALL", "DEFAULT") or any(
        word in limit for word in ("BF16", "FP16", "AMX", "AVX10")
    )
    return is_allowed and torch.cpu._is_avx512_bf16_supported()


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve "auto" for `device`, and return a key of `PRECISIONS`."""
    if name == "auto" and device.type == "cuda":
        name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif name == "auto":
        name = "bf16" if device.type == "cpu" and cpu_supports_bf16() else "fp32"
    if name not in PRECISIONS:
        raise InputError(f'Unknown precision "{name}". Use auto, fp32, bf16 or fp16.')
    if name == "fp16" and device.type != "cuda":
        raise InputError("--precision fp16 needs a CUDA device. Use auto, bf16 or fp32.")
    return name


def get_default_batch_size(device: torch.device) -> int:
    """Images per backbone call. On a CPU, one image per core is faster than a batch."""
    return 1 if device.type == "cpu" else 16


def disable_onednn() -> AbstractContextManager:
    """A backbone first run in this context keeps plain layers, which exporters can trace."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
