"""The values of `--backbone`. This imports nothing heavy."""

from wsod_fss.errors import InputError

BACKBONE_NAMES = ("small", "base", "large")


def check_backbone_name(backbone: str | None) -> None:
    """Raise unless `backbone` is None or one of `BACKBONE_NAMES`."""
    if backbone not in (None, *BACKBONE_NAMES):
        raise InputError(f'--backbone is "{backbone}". Use small, base or large.')
