"""Tiny models of every family, and generated batches for them."""

import copy

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from safetensors.torch import save_file

from wsod_fss.datasets import PackEpisodeInputs, PackTagInputs
from wsod_fss.registry import MODELS

CNN = {"type": "SmallCNN", "channels": 8}
VIT = {"type": "ViTBackbone", "architecture": "test_vit", "out_indices": (0, 1, 2)}
ROI_ALIGN = {"type": "RoIFeatureExtractor", "roi_size": 2, "hidden_channels": 8, "dropout": 0.0}
MATRIX_POOLING = ROI_ALIGN | {"pooling": "MatrixRoIPool", "reduced_channels": 4}
DETECTOR = {"backbone": CNN, "freeze_backbone": False, "num_classes": 3}
SEGMENTOR = {"backbone": CNN, "freeze_backbone": False, "channels": 8}
CONFIGS = {
    "WCCN": DETECTOR
    | {
        "type": "WCCN",
        "loc_head": {"type": "LocationHead", "hidden_channels": 8},
        "seg_head": {"type": "SegmentationHead"},
        "proposal_head": {"type": "CAMProposalGenerator"},
        "mil_head": {"type": "MILHead", "roi_extractor": ROI_ALIGN},
    },
    "VotingWCCN": {
        "type": "WCCN",
        "backbone": VIT,
        "num_classes": 3,
        "loc_head": {"type": "LocationHead", "pooling": "top", "topk": 3, "background_ratio": 0.3},
        "seg_head": {"type": "SegmentationHead"},
        "proposal_head": {
            "type": "VotingProposalHead",
            "hidden_channels": 8,
            "voting": {"num_votes": 16, "max_per_class": 4},
        },
        "mil_head": {
            "type": "MILHead",
            "loss_type": "sigmoid",
            "instance_weight": 0.5,
            "roi_extractor": MATRIX_POOLING,
        },
        "smoothing_rounds": 1,
        "object_threshold": 0.45,
    },
    "ProjectedWCCN": DETECTOR
    | {
        "type": "WCCN",
        "projector": {"type": "LevelProjector", "channels": (3, 6, 99)},
        "loc_head": {"type": "LocationHead"},
        "proposal_head": {"type": "CAMProposalGenerator"},
        "smoothing_rounds": 2,
        "smoothing_level": 0,
    },
    "WSDDN": DETECTOR | {"type": "WSDDN", "roi_extractor": MATRIX_POOLING},
    "OICR": DETECTOR | {"type": "OICR", "roi_extractor": ROI_ALIGN, "refinements": 2},
    "BriNet": SEGMENTOR
    | {
        "type": "BriNet",
        "exchange": {"type": "InformationExchange"},
        "correlation": {"type": "MultiPathCorrelation"},
        "decoder": {"type": "BriNetDecoder", "skip_channels": 4},
    },
    "CaNet": SEGMENTOR | {"type": "CaNet", "iterations": 2},
    "PGNet": SEGMENTOR | {"type": "PGNet"},
    "SimilarityBriNet": {
        "type": "SimilarityBriNet",
        "backbone": VIT,
        "samples": 8,
        "exchange": {"type": "LabelExchange"},
        "correlation": {"type": "KernelCorrelation"},
        "decoder": {"type": "AffinityDecoder", "width": 8, "region_rounds": 1},
    },
}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def get_model_config(tmp_path_factory):
    """Return a family's config. Its ViT, if it has one, is frozen with random saved weights."""
    weights = tmp_path_factory.mktemp("vit") / "model.safetensors"
    torch.manual_seed(0)
    vit = MODELS.build(VIT)
    vit.init_weights()
    save_file(vit.network.state_dict(), weights)

    def get_config(family, **overrides):
        pretrained = str(weights) if CONFIGS[family]["backbone"] is VIT else None
        return copy.deepcopy(CONFIGS[family]) | {"pretrained": pretrained} | overrides

    return get_config


@pytest.fixture(scope="session")
def build_model(get_model_config):
    """Build a family's model in evaluation mode, with the same weights every time."""

    def build(family, **overrides):
        torch.manual_seed(0)
        return MODELS.build(get_model_config(family, **overrides)).eval()

    return build


@pytest.fixture(scope="session")
def create_batch():
    """Collate one generated sample for each (height, width); `start` is the first one's seed."""

    def draw_image(random, shape):
        image, mask = random.integers(0, 80, (*shape, 3), np.uint8), np.zeros(shape, np.uint8)
        y, x = random.integers(0, 16, 2)
        image[y : y + 24, x : x + 28] += random.integers(60, 175, 3, np.uint8)
        mask[y : y + 24, x : x + 28] = 1
        return {"img": image, "gt_seg_map": mask, "img_shape": shape}

    def create_sample(task, seed, shape):
        random = np.random.default_rng(seed)
        results = draw_image(random, shape) | {"scale_factor": (0.5, 0.5)}
        results["ori_shape"] = 2 * shape[0], 2 * shape[1]
        if task == "segmentation":
            supports = [draw_image(random, shape) for _ in range(2)]
            return PackEpisodeInputs()(results | {"supports": supports})
        corners = random.uniform(0, 24, (6, 2))
        proposals = np.hstack([corners, corners + random.uniform(8, 24, (6, 2))])
        tags = np.roll([1, 0, 0], seed)
        return PackTagInputs()(results | {"gt_tags": tags, "ori_proposals": proposals})

    def create(model, shapes=((48, 64),) * 2, start=0):
        samples = [create_sample(model.task, *item) for item in enumerate(shapes, start)]
        return pseudo_collate(samples)

    return create
