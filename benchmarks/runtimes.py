#!/usr/bin/env python
"""DINOv2-S on one 504 px image in other runtimes, against our own path. Needs `[export]`."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import timm
import torch
from onnxruntime.quantization import quantize_dynamic
from timing import measure_seconds

from wsod_fss.apis import FewShotSegInferencer
from wsod_fss.datasets.transforms.loading import TransformedImage
from wsod_fss.evaluation.tables import format_markdown_table

SIDE = 504


def list_runtimes(path: Path, temporary_directory: Path) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each gives the last block's tokens. Plain fp32 comes first."""
    model = FewShotSegInferencer(device="cpu").model
    pixels = TransformedImage(str(path), (SIDE, SIDE)).load()
    image = model.data_preprocessor.stack_images([pixels]).contiguous()
    network = timm.create_model(model.backbone.config["architecture"], True, img_size=SIDE)
    network.eval().forward = network.forward_features
    yield "PyTorch, fp32", lambda: network(image)
    yield "ours", lambda: model.backbone(image)[-1].flatten(2).mT

    plain, quantized, feed = (
        temporary_directory / "fp32.onnx",
        temporary_directory / "int8.onnx",
        {"image": image.numpy()},
    )
    torch.onnx.export(network, (image,), plain, input_names=list(feed), verbose=False)
    graph = onnx.load(plain)
    del graph.graph.value_info[:]  # The quantizer's own shape inference disagrees with them.
    quantize_dynamic(graph, quantized, ["MatMul"], per_channel=True)
    for onnx_path in (plain, quantized):
        session = onnxruntime.InferenceSession(onnx_path)
        yield f"ONNX Runtime, {onnx_path.stem}", lambda one=session: one.run(None, feed)[0]
    if find_spec("openvino"):
        import openvino

        compiled = openvino.compile_model(plain, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
        yield "OpenVINO, bf16", lambda: compiled(feed)[0]

    for block in network.blocks:
        block.attn.fused_attn = False
    fused = torch.compile(network.bfloat16(), options={"freezing": True})
    yield "torch.compile, bf16", lambda: fused(image.bfloat16())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    torch.set_grad_enabled(False)
    rows, exact = [], None
    with tempfile.TemporaryDirectory() as directory:
        for name, run in list_runtimes(parser.parse_args().image, Path(directory)):
            patches = torch.as_tensor(run())[0, -((SIDE // 14) ** 2) :].float()
            exact = patches if exact is None else exact
            cosine = torch.cosine_similarity(patches, exact).mean()
            rows.append([name, round(1000 * measure_seconds(run, 9)), f"{cosine:.4f}"])
    print(format_markdown_table(["runtime", "ms", "cosine with fp32"], rows))
