"""Loading pretrained weights."""

from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from wsod_fss.errors import InputError
from wsod_fss.fileio.weights import locate_weights


def read_weights(name: str) -> dict[str, Tensor]:
    """Read the state dict that `locate_weights` finds."""
    path = locate_weights(name)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is not a valid safetensors file. Download it again.") from error


@CheckpointLoader.register_scheme(prefixes="hf://")
def _read_for_init_cfg(name: str, map_location: object = None) -> dict[str, Tensor]:
    return read_weights(name.removeprefix("hf://"))


def load_pretrained(network: nn.Module, name: str) -> None:
    """Load every weight of `network`. The file may hold more, such as a classifier."""
    weights = read_weights(name)
    for key, expected in network.state_dict().items():
        is_match = key in weights and weights[key].shape == expected.shape
        if not is_match and not key.endswith("num_batches_tracked"):
            raise InputError(
                f'The weights "{name}" do not match {type(network).__name__} (first at {key}). '
                "Set model.pretrained to weights of this backbone, or to None."
            )
    network.load_state_dict(weights, strict=False)
