"""Plain versions to time against: fp32 PyTorch, with nothing folded, packed or shared."""

import copy
from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision

from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.losses.mask_losses import compute_cross_entropy
from wsod_fss.models.segmentors.refinement import compute_foreground_iou


def build_resnet_trunk() -> Callable[[], Any]:
    """Stages 1 to 3, dilated, on one pair at 353 px."""
    network = torchvision.models.resnet50(replace_stride_with_dilation=[False, True, True])
    trunk, pair = (
        torch.nn.Sequential(*list(network.children())[:7]).eval(),
        torch.rand(2, 3, 353, 353),
    )
    return lambda: trunk(pair)


def build_timm_vit(architecture: str, side: int) -> Callable[[], Any]:
    network = timm.create_model(architecture, img_size=side).eval()
    image = torch.rand(1, 3, side, side)
    return lambda: network(image)


def build_vgg_convolutions() -> Callable[[], Any]:
    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    image = torch.rand(1, 3, 480, 640)
    return lambda: layers(image)


def run_literal_refinement(
    model: Any, query: Any, support: Any, mask: torch.Tensor, steps: int
) -> None:
    """The paper's loop as written: both images pass through the whole network, twice a step."""

    def segment(target: Any, example: Any, example_mask: torch.Tensor) -> torch.Tensor:
        embeddings = [
            model.embed(model.extract_feat(model.data_preprocessor.stack_images([image])))
            for image in (target, example)
        ]
        return model.decode_query(
            embeddings[0], model.encode_support(embeddings[1:], [example_mask])
        ).logits

    saved = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.get_refined_parameters(), lr=0.025)
    for _ in range(steps):
        pseudo_mask = (resize(segment(query, support, mask).float(), mask.shape[2:]) > 0).byte()
        with torch.enable_grad():
            logits = segment(support, query, pseudo_mask)
            compute_foreground_iou([logits], [mask]).item()
            model.zero_grad()
            compute_cross_entropy(logits, mask).backward()
        optimizer.step()
    segment(query, support, mask)
    model.load_state_dict(saved)
