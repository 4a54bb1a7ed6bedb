"""Test accuracy and wall time of whole `distill train` commands: `TABLE [ARCH...]`."""

import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.common import (
    BOTTLE,
    DATA,
    DISTILL,
    MAGNETIC_TILE_BY_IMAGE,
    METAL_PLATE,
    measure_process,
    open_benchmark_directory,
)
from distill import Run, make_config
from distill.evaluation.metrics import METRIC_NAMES
from distill.inference.scorer import count_model_cost
from distill.runs import read_json_lines

PAPER_ARCHS = ("mst", "mmr", "bsdrd", "rd")


class Experiment(NamedTuple):
    arch: str
    source: Path
    flags: str = ""
    seed_count: int = 1


TABLES = {
    "small": [Experiment(arch, source, "--preset small") for source in (BOTTLE, METAL_PLATE) for arch in PAPER_ARCHS],
    "full-size": [Experiment(arch, BOTTLE, "--steps 30 --batch-size 8") for arch in PAPER_ARCHS],
    "raw": [
        Experiment("rd", DATA / "aitex", "--preset small --steps 200 --set image.tiles=auto"),
        Experiment("rd", DATA / "aitex", "--preset small --steps 200 --set image.tiles=[1,1]"),
        Experiment("mst", DATA / "magnetic-tile", "--preset small --steps 200"),
    ],
    "by-image": [
        Experiment("fast", MAGNETIC_TILE_BY_IMAGE, seed_count=3),
        Experiment("bsdrd", MAGNETIC_TILE_BY_IMAGE, "--preset small", seed_count=3),
    ],
}


def measure_training(arch: str, source: Path, flags: str, run: Run) -> tuple[float, float]:
    return measure_process(*DISTILL, "train", "--arch", arch, "--data", source, *flags.split(), "--out", run.directory)


def run_experiment(experiment: Experiment) -> None:
    test_metrics, costs = [], []
    for seed in range(experiment.seed_count):
        with open_benchmark_directory() as directory:
            source, run = experiment.source, Run(directory / "run")
            costs.append(measure_training(experiment.arch, source, f"{experiment.flags} --seed {seed}", run))
            test_metrics.append(run.metrics["test"])
            losses = [row["loss"] for row in read_json_lines(run.log_file)]
            config = make_config(file=run.config_file)

    print(f"{experiment.arch} {experiment.source.name} {experiment.flags}")
    for name in METRIC_NAMES[:3]:
        values = [metrics[name] for metrics in test_metrics]
        intervals = [metrics["intervals"].get(name, [np.nan] * 2) for metrics in test_metrics]
        low, high = np.mean(intervals, axis=0)
        print(f"  {name} {fmean(values):.4f} ({low:.3f}-{high:.3f}), seeds {np.round(values, 3)}")
    seconds, megabytes = np.max(costs, axis=0)
    parameter_count, operation_count = count_model_cost(config)
    print(
        f"  {seconds:.0f} s, {megabytes:.0f} MB, loss {fmean(losses[:3]):.2f} -> {fmean(losses[-3:]):.2f}, "
        f"{parameter_count / 1e6:.1f} M parameters, {operation_count / 1e9:.1f} GFLOPs",
        flush=True,
    )


def main() -> None:
    table_name, *archs = sys.argv[1:]
    for experiment in TABLES[table_name]:
        if experiment.arch in archs or not archs:
            run_experiment(experiment)


if __name__ == "__main__":
    main()
