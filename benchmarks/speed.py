#!/usr/bin/env python
"""Time the models in one process, each against a plain baseline from the same run."""

import argparse
import resource
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import references
import torch
from PIL import Image
from timing import measure_seconds, measure_seconds_per_image
from torch.utils.flop_counter import FlopCounterMode

from wsod_fss.apis import FewShotSegInferencer, WeakDetInferencer, load_config
from wsod_fss.datasets import PascalMasks
from wsod_fss.datasets.transforms.loading import TransformedImage
from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.images.decoding import read_image
from wsod_fss.models.segmentors.structures import Shot
from wsod_fss.proposals import EdgeBoxes, SelectiveSearch
from wsod_fss.registry import DATASETS, MODELS
from wsod_fss.runtime.device import PRECISIONS, choose_device, choose_precision, disable_onednn

CHAIR, DOG, PERSON = 9, 12, 15
Row = tuple[str, float, str, float]
"""The task, its seconds, the baseline and its seconds."""


def count_gflop(function: Callable[[], Any]) -> float:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() / 1e9


class Benchmark:
    def __init__(self, devkit: Path, device: torch.device, image_count: int) -> None:
        self.devkit, self.device, self.precision = devkit, device, choose_precision("auto", device)
        self.images = sorted((devkit / "VOC2012/JPEGImages").glob("*.jpg"))[100 : 100 + image_count]
        self.mask = np.pad(np.ones((153, 153), np.uint8), 100)
        square = torch.rand(2048, 2048).to(device, PRECISIONS[self.precision])
        fastest = min(measure_seconds(lambda: square @ square, 1) for _ in range(30))
        self.peak = 2 * 2048**3 / 1e9 / fastest
        self.gflop: dict[str, float] = {}
        self.authors = peers.measure_brinet()

    def _build_tuned(self, config: dict) -> Any:
        model = MODELS.build({**config, "precision": self.precision}).to(self.device)
        return model.to(memory_format=torch.channels_last)

    def measure_paper_brinet(self) -> Iterator[Row]:
        config = load_config("brinet_pascal.py").model
        config.refinement.update(steps=5, threshold=9)  # So that it never stops early.
        plain, tuned = MODELS.build(config).eval(), self._build_tuned(config)
        refining = self._build_tuned({**config, "test_cfg": {"refine": True}})
        for model in (plain, tuned, refining):
            model.decoder.decode[-1].bias.data += 1  # Refinement needs a non-empty mask.
        tuned.optimize_for_inference(), refining.optimize_for_inference()
        query, support = (TransformedImage(str(x), (353, 353)).load() for x in self.images[:2])
        mask = torch.from_numpy(self.mask)[None, None]

        def segment(model: Any, encoded: Any = None) -> Any:
            def extract(image: np.ndarray) -> Any:
                return model.extract_feat(model.data_preprocessor.stack_images([image]))

            encoded = encoded or model.encode_shots([Shot(extract(support), mask.to(model.device))])
            model.segment(extract(query), [], [[encoded]])
            return encoded

        def measure_literal(model: Any, warm_up: bool) -> float:
            arguments = model, query, support, mask.to(model.device), 5
            return measure_seconds(
                partial(references.run_literal_refinement, *arguments), 1, warm_up
            )

        name, fp32 = "BriNet, one pair", measure_seconds(partial(segment, plain), 3)
        self.gflop[name], literal = (
            count_gflop(partial(segment, plain)),
            measure_literal(plain, False),
        )
        with tuned.autocast():
            pair = measure_seconds(partial(segment, tuned))
            yield name, pair, "the authors' code", self.authors
            yield name, pair, "ours in fp32", fp32
            yield name, pair, "the authors' code in bf16", self.authors * peers.BRINET_BF16_RATIO
            further = measure_seconds(partial(segment, tuned, segment(tuned)))
            yield "BriNet, each further query", further, "the authors' code", self.authors
            row = "BriNet, 5 steps of refinement", measure_seconds(partial(segment, refining), 2)
            yield *row, "the literal loop in fp32", literal
            yield *row, "the literal loop on our tuned model", measure_literal(tuned, True)

    def measure_backbones(self) -> Iterator[Row]:
        for name, count, side in [
            ("brinet_pascal", 2, 353),
            ("brinet_dinov2_pascal", 1, 420),
            ("brinet_dinov2_base_pascal", 1, 420),
        ]:
            config = load_config(f"{name}.py").model
            model = self._build_tuned(config)
            pixels = TransformedImage(str(self.images[0]), (side, side)).load()
            images = model.data_preprocessor.stack_images([pixels] * count)
            architecture = config.backbone.get("architecture")
            plain = (
                references.build_timm_vit(architecture, side)
                if architecture
                else references.build_resnet_trunk()
            )
            ours = measure_seconds(partial(model.backbone, images), 3)
            yield f"backbone of {name}", ours, "plain fp32", measure_seconds(plain, 3)

    def _measure_inferencer(
        self,
        name: str,
        build: Callable[..., Any],
        use: Callable[[Any], Any],
        peer: tuple[str, float],
    ) -> Iterator[Row]:
        def measure_each(model: Any, count: int = len(self.images)) -> float:
            return measure_seconds_per_image(lambda image: use(model(image)), self.images[:count])

        with disable_onednn():
            plain = build(device="cpu", precision="fp32")
            plain(self.images[0])
        model = build(device=str(self.device))
        one, title = measure_each(model), f"{name}, one file"
        self.gflop[title] = count_gflop(lambda: [plain(image) for image in self.images[:2]]) / 2
        yield title, one, *peer
        yield title, one, "ours in plain fp32", measure_each(plain, 3)
        yield f"{title}, fast", measure_each(build(device=str(self.device), fast=True)), *peer
        many = measure_seconds(lambda: list(map(use, model(self.images))), 1, warm_up=False) / len(
            self.images
        )
        yield f"{name}, each of many files", many, *peer
        with tempfile.TemporaryDirectory() as directory:
            Image.open(self.images[0]).resize((6000, 4000)).save(
                large := Path(directory) / "large.jpg"
            )
            yield f"{name}, 24 megapixels", measure_seconds(lambda: use(model(large)), 3), *peer

    def measure_bundled(self) -> Iterator[Row]:
        source = PascalMasks(data_root=str(self.devkit), split="val")
        pairs = sorted(source.compute_areas({DOG, CHAIR, PERSON}))

        def list_examples(label: int, count: int) -> list[tuple]:
            ids = [image for image, its_label in pairs if its_label == label][:count]
            return [
                (source.get_image_path(i), source.load_mask(i, label) == 1, str(label)) for i in ids
            ]

        def build_segmentor(shots: int = 1, labels: Sequence[int] = (DOG,), **options: Any) -> Any:
            model = FewShotSegInferencer(**options)
            model.set_support([one for label in labels for one in list_examples(label, shots)])
            return model

        peer = "the authors' BriNet", self.authors
        yield from self._measure_inferencer(
            "segmentor", build_segmentor, lambda result: result.mask, peer
        )
        dogs = [image for image, *_ in list_examples(DOG, 20)[5:][: len(self.images) // 2]]
        for name, options in [
            ("1 shot", {}),
            ("5 shots", {"shots": 5}),
            ("3 classes", {"labels": (DOG, CHAIR, PERSON)}),
            ("SAM", {"sam": True}),
        ]:
            model = build_segmentor(device=str(self.device), **options)
            each = measure_seconds_per_image(lambda image, m=model: m(image).mask, dogs)
            yield f"segmentor, images of the class, {name}", each, *peer
        peer = "VGG16's convolutions", peers.measure_vgg()
        yield from self._measure_inferencer(
            "detector", WeakDetInferencer, lambda result: result.boxes, peer
        )

    def measure_proposals(self) -> Iterator[Row]:
        image = read_image(self.images[0])
        full = measure_seconds(lambda: SelectiveSearch()(image), 1, warm_up=False)
        quick = {
            "Selective Search, short": SelectiveSearch("single", 224),
            "EdgeBoxes": EdgeBoxes(),
        }
        for name, source in quick.items():
            yield (
                name,
                measure_seconds(partial(source, image), 1),
                "Selective Search, fast mode",
                full,
            )

    def measure_training_steps(self) -> Iterator[Row]:
        year = {"train_dataloader.dataset.year": 2012}
        for name, options in [("brinet_dinov2_pascal", {}), ("wccn_dinov2_voc", year)]:
            config = load_config(f"{name}.py", data_root=self.devkit, limit=8, options=options)
            dataset = DATASETS.build(config.train_dataloader.dataset)

            def measure_step(model: Any, repeats: int, dataset: Any = dataset) -> float:
                cache = FeatureCache(model, dataset)
                with cache.skip_decoding():
                    samples = list(map(cache.load_sample, range(8)))

                @torch.enable_grad()
                def run_step() -> None:
                    batch = model.data_preprocessor(cache.collate(samples), True)
                    sum(model(**batch, mode="loss").values()).backward()

                return measure_seconds(run_step, repeats)

            plain = measure_step(MODELS.build(config.model), 2)
            tuned = measure_step(self._build_tuned(config.model), 3)
            yield f"{name}, a step of 8, cached", tuned, "ours in fp32", plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["paper_brinet", "backbones", "bundled", "proposals", "training_steps"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    parser.add_argument("--images", type=int, default=40, help="for the bundled models")
    parser.add_argument("--device")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    benchmark, rows = Benchmark(args.data_root, choose_device(args.device), args.images), []
    for part in args.only:
        for name, ours, baseline, theirs in getattr(benchmark, f"measure_{part}")():
            gflop = benchmark.gflop.get(name)
            utilization = f"{gflop / ours / benchmark.peak:.0%}" if gflop else ""
            rows.append(
                [
                    name,
                    round(1000 * ours),
                    baseline,
                    round(1000 * theirs),
                    f"{theirs / ours:.2f}x",
                    utilization,
                ]
            )
    print(format_markdown_table(["task", "ms", "baseline", "its ms", "speed-up", "of peak"], rows))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\nPeak: {benchmark.peak:.0f} GFLOP/s, {benchmark.precision}. Memory: {memory:.1f} GB")


if __name__ == "__main__":
    main()
