"""The DINOv2 models as ONNX graphs, in fp32. docs/deployment.md lists their inputs and outputs."""

import json
import logging
import os
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsod_fss.apis.config import import_custom_modules
from wsod_fss.datasets.pipelines import (
    build_pipeline,
    derive_support_pipeline,
    get_support_pipeline,
)
from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import atomic_path
from wsod_fss.models import WCCN, FeatureBatch, PaddedFeatures, SimilarityBriNet
from wsod_fss.models.layers.tokens import SupportTokens
from wsod_fss.runtime.device import disable_onednn
from wsod_fss.serialization.model_directory import BUNDLED_MODELS
from wsod_fss.serialization.saved_model import SavedModel

# The detector's graph has the input shape of a 4:3 landscape image.
EXAMPLE_SHAPE = (300, 400)
SUPPORT_TENSORS = ("foreground", "background", "prototypes", "regressions")
CPU = torch.device("cpu")


class Graph(nn.Module):
    """One ONNX graph, with the names of its `inputs` and `outputs`."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, frozen = model, model.backbone.frozen_network
        with disable_onednn():
            self.network = frozen.get_fused_module(CPU, torch.float32) if frozen else model.backbone

    def extract_feat(self, pixels: Tensor) -> FeatureBatch:
        """Run the backbone on uint8 (1, H, W, 3) RGB."""
        images = self.model.data_preprocessor.normalize(pixels)
        return FeatureBatch(list(self.network(images)), images)


class DetectorGraph(Graph):
    """An image to the normalized boxes of every class."""

    inputs, outputs = ("photo",), ("boxes", "scores", "labels", "tag_scores", "class_maps")

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        labels = torch.arange(self.model.num_classes)
        pairs = torch.stack([torch.zeros_like(labels), labels], dim=1)
        features = PaddedFeatures.from_levels(self.extract_feat(image).levels)
        instances, tag_scores, maps = self.model.predict_instances(features, [], pairs)
        boxes = (instances.bboxes / features.get_box_scale(0)).clamp(0, 1)
        return boxes, instances.scores, instances.labels, tag_scores[0], [*maps.values()][-1][0]


class SupportGraph(Graph):
    """One shot to its encoding."""

    inputs, outputs = ("photo", "mask"), SUPPORT_TENSORS

    def forward(self, image: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        embedding = self.model.embed(self.extract_feat(image))
        tokens, kernels = self.model.encode_support([embedding], [mask[:, None]])
        return *tokens, *kernels


class QueryGraph(Graph):
    """A query and a shot's encoding to foreground probabilities."""

    inputs, outputs = ("photo", *SUPPORT_TENSORS), ("scores", "presence")

    def forward(self, image: Tensor, *support: Tensor) -> tuple[Tensor, ...]:
        query = self.model.embed(self.extract_feat(image))
        prediction = self.model.decode_query(query, (SupportTokens(*support[:2]), support[2:]))
        return prediction.compute_scores()[:, 0], prediction.compute_presence()


def export_onnx(
    model: str | os.PathLike, out: str | os.PathLike, custom_imports: Sequence[str] = ()
) -> list[Path]:
    """Write a model directory, or the bundled "segmenter" or "detector", into `out`."""
    if not find_spec("onnxscript"):
        raise InputError('Export needs an extra. In the project, run: pip install ".[export]"')
    import_custom_modules(custom_imports)
    saved = SavedModel.open(BUNDLED_MODELS.get(str(model), Path(model)))
    built, preprocessing = (
        saved.build(CPU, "fp32").requires_grad_(False),
        saved.metadata["preprocessing"],
    )
    image = _create_example(derive_support_pipeline(preprocessing["pipeline"]))
    graphs: dict[str, tuple[Graph, tuple]]
    if isinstance(built, SimilarityBriNet):
        support = _create_example(get_support_pipeline(preprocessing))
        shot = support, torch.ones_like(support[..., 0])
        graphs = {
            "segmenter_support": (SupportGraph(built), shot),
            "segmenter_query": (QueryGraph(built), (image, *SupportGraph(built)(*shot))),
        }
    elif isinstance(built, WCCN) and hasattr(built.proposal_head, "voting"):
        graphs = {"detector": (DetectorGraph(built), (image,))}
    else:
        raise InputError(f"{model}: only models of the DINOv2 configs can be exported.")
    paths = [Path(out) / f"{name}.onnx" for name in graphs]
    for path in filter(Path.exists, paths):
        raise InputError(f"{path} exists. Delete it, or choose another --out.")
    keys = saved.metadata.keys() & {"classes", "score_threshold", "score_thresholds"}
    metadata = {key: saved.metadata[key] for key in keys}
    for path, (graph, example) in zip(paths, graphs.values(), strict=True):
        _write_graph(path, graph, example, metadata)
    return paths


def _create_example(pipeline: Sequence[dict]) -> Tensor:
    image, mask = np.zeros((*EXAMPLE_SHAPE, 3), np.uint8), np.ones(EXAMPLE_SHAPE, np.uint8)
    results = {"source": image, "ori_shape": EXAMPLE_SHAPE, "gt_seg_map": mask}
    return torch.from_numpy(build_pipeline(pipeline)(results)["img"])[None]


def _write_graph(path: Path, graph: Graph, example: tuple, metadata: dict[str, Any]) -> None:
    for name in ("torch.onnx", "onnx_ir", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # A first run caches the position embeddings, so that they are exported as constants.
    graph.eval()(*example)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            graph, example, input_names=graph.inputs, output_names=graph.outputs, verbose=False
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the exporting machine's paths.
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    with atomic_path(path) as temporary_path:
        program.save(temporary_path, external_data=False)
