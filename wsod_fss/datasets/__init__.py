"""The registered datasets, mask sources, transforms and samplers."""

from wsod_fss.datasets.custom import CustomMasks, CustomTagDataset
from wsod_fss.datasets.episodes import EpisodeDataset
from wsod_fss.datasets.mask_sources import (
    CocoMasks,
    CombinedMasks,
    Fss1000Masks,
    MaskSource,
    PascalMasks,
)
from wsod_fss.datasets.samplers import ResumableSampler
from wsod_fss.datasets.tag_datasets import BaseTagDataset, CocoTags, VocTags
from wsod_fss.datasets.transforms.color import ReverseChannels, RotateEpisodeHue
from wsod_fss.datasets.transforms.formatting import PackEpisodeInputs, PackTagInputs
from wsod_fss.datasets.transforms.geometric import (
    CropAroundMask,
    RandomChoiceCrop,
    RandomFlip,
    ResizeToMultiple,
)
from wsod_fss.datasets.transforms.loading import GenerateProposals, LoadImageFromFile

__all__ = [
    "BaseTagDataset",
    "CocoMasks",
    "CocoTags",
    "CombinedMasks",
    "CropAroundMask",
    "CustomMasks",
    "CustomTagDataset",
    "EpisodeDataset",
    "Fss1000Masks",
    "GenerateProposals",
    "LoadImageFromFile",
    "MaskSource",
    "PackEpisodeInputs",
    "PackTagInputs",
    "PascalMasks",
    "RandomChoiceCrop",
    "RandomFlip",
    "ResizeToMultiple",
    "ResumableSampler",
    "ReverseChannels",
    "RotateEpisodeHue",
    "VocTags",
]
