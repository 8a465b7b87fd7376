"""Stand-ins for the peers' code. Importing this loads no PyTorch, so it costs no memory."""

import subprocess
import sys
from pathlib import Path

# On 2 cores, the authors' BriNet took this many times as long as its own trunk.
BRINET_PER_TRUNK = 1.74
# Under bf16 autocast, it took this fraction of its fp32 time.
BRINET_BF16_RATIO = 0.279 / 0.495


def _measure_in_subprocess(reference: str) -> float:
    """In this process, the allocator settings would speed a peer up by as much as a third."""
    program = (
        "import references, timing, torch; torch.set_grad_enabled(False); "
        f"print(timing.measure_seconds(references.{reference}(), 9))"
    )
    return float(
        subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
    )


def measure_brinet() -> float:
    return BRINET_PER_TRUNK * _measure_in_subprocess("build_resnet_trunk")


def measure_vgg() -> float:
    return _measure_in_subprocess("build_vgg_convolutions")
