"""Speed beside anomalib, in alternating rounds: `rd` training (`training`), and pixel metrics (`metrics`)."""

import itertools
import json
import resource
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.common import (
    BOTTLE,
    MAGNETIC_TILE_BY_IMAGE,
    PEER_PRECISIONS,
    ask_peer,
    format_spread,
    link_all,
    measure_process,
    run_benchmarks,
)
from benchmarks.timing import time_training
from distill.device import choose_precision
from distill.evaluation.accumulator import GroundTruth, SplitAccumulator
from shards.dataset import Record
from shards.geometry import Geometry
from shards.images import decode_image
from shards.masks import read_mask
from shards.samples import Sample
from shards.sources.registry import list_source

ROUND_COUNT, STEP_COUNT, BATCH_SIZE, MAP_SIDE = 3, 30, 8, 256
# Pixel metrics need only the mask, so all maps share one record.
MAP_RECORD = Record("map", "test", "defect", "", "", "", MAP_SIDE, MAP_SIDE, digest="0", shard="", image=[], mask=None)
OUR_METRICS_SCRIPT = "import pathlib, sys, benchmarks.speed as s; s.measure_our_metrics(pathlib.Path(sys.argv[1]))"


def compare_training(directory: Path) -> None:
    link_all(sorted(BOTTLE.glob("train/good/*")), directory / "train")
    settings = {
        "arch": "rd",
        "model.teacher": "resnet18.tv_in1k",
        "data.source": str(BOTTLE),
        "train.steps": STEP_COUNT,
        "train.batch_size": BATCH_SIZE,
    }
    our_precision = choose_precision("auto")
    our_rates = []
    peer_rates: dict[str, list[float]] = {"fp32": [], our_precision: []}
    for index in range(ROUND_COUNT):
        (timing,) = time_training(settings, directory / f"run-{index}")
        our_rates.append(timing["rate"])
        for precision, rates in peer_rates.items():
            timing = ask_peer("rate", directory, "resnet18", BATCH_SIZE, STEP_COUNT // 2, PEER_PRECISIONS[precision])
            rates.append(timing["rate"])
    print(f"rd training, ours in {our_precision}: {format_spread(our_rates)} images/s")
    for precision, rates in peer_rates.items():
        speedups = [our_rate / peer_rate for our_rate, peer_rate in zip(our_rates, rates)]
        print(f"  anomalib in {precision}: {format_spread(rates)} images/s, {format_spread(speedups, 2)} x")


def create_map(sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return smooth noise that is higher on the defects of `sample`, and their mask."""
    mask = read_mask(sample.masks, sample.image, decode_image(sample.image).shape[:2])
    assert mask is not None
    resized_mask = cv2.resize(mask.astype(np.uint8), (MAP_SIDE, MAP_SIDE), interpolation=cv2.INTER_NEAREST)
    noise = 12 * rng.standard_normal((MAP_SIDE, MAP_SIDE), np.float32) + resized_mask
    return cv2.GaussianBlur(noise, (0, 0), 4), resized_mask > 0


def write_maps(directory: Path) -> int:
    """Write a map and a mask for each test image of Magnetic Tile, in batches, and return their count."""
    rng = np.random.default_rng(0)
    samples = [sample for sample in list_source(MAGNETIC_TILE_BY_IMAGE).samples if sample.split == "test"]
    for index, batch in enumerate(itertools.batched(samples, BATCH_SIZE, strict=False)):
        maps, masks = zip(*(create_map(sample, rng) for sample in batch))
        np.savez(directory / f"maps-{index:04d}.npz", anomaly_map=maps, gt_mask=masks)
    return len(samples)


def measure_our_metrics(directory: Path) -> None:
    initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started_at = time.perf_counter()
    accumulator = SplitAccumulator(torch.device("cpu"))
    for file in sorted(directory.glob("maps-*.npz")):
        for anomaly_map, mask in zip(*np.load(file).values()):
            truth = GroundTruth.from_mask(MAP_RECORD, mask, Geometry(mask.shape))
            accumulator.add_image(torch.zeros(()), torch.from_numpy(anomaly_map), truth)
    metrics = accumulator.get_results().sum_histograms().compute_metrics()
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes
    costs = {"seconds": time.perf_counter() - started_at, "megabytes": kilobytes / 1024}
    (directory / "ours.json").write_text(json.dumps(metrics | costs))


def compare_metrics(directory: Path) -> None:
    print(f"pixel metrics of {write_maps(directory)} maps; memory is the peak above that of the imports")
    our_results, peer_results = [], []
    for _ in range(ROUND_COUNT):
        measure_process(sys.executable, "-c", OUR_METRICS_SCRIPT, directory)
        our_results.append(json.loads((directory / "ours.json").read_text()))
        peer_results.append(ask_peer("metrics", directory))
    for name, results in (("ours", our_results), ("anomalib", peer_results)):
        seconds = [result["seconds"] for result in results]
        megabytes = [result["megabytes"] for result in results]
        print(
            f"  {name}: {format_spread(seconds, 2)} s, {format_spread(megabytes, 0)} MB, "
            f"pixel AUROC {results[0]['pixel_auroc']:.4f}, AUPRO {results[0]['aupro']:.4f}"
        )
    speedups = [peer["seconds"] / ours["seconds"] for ours, peer in zip(our_results, peer_results)]
    print(f"  {format_spread(speedups)} x")


if __name__ == "__main__":
    run_benchmarks(training=compare_training, metrics=compare_metrics)
