"""The default model on the suite, through the command line.

accuracy: test metrics. few: from 16 good images. mislabeled: with defects as 5% of the good images.
update: before and after `distill update` with ten defects, on the other test images.
"""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import click
import numpy as np

from benchmarks.common import (
    BOTTLE,
    DATA,
    DISTILL,
    MAGNETIC_TILE,
    METAL_PLATE,
    measure_process,
    open_benchmark_directory,
)
from distill import Run
from distill.evaluation.metrics import compute_image_auroc
from shards.files import write_csv
from shards.samples import GOOD, Sample
from shards.sources.registry import list_source

SUITE = {name: DATA / "suite" / name for name in ("screw", "capsule", "fryum", "solar")} | {"tile": MAGNETIC_TILE}
SOURCES = SUITE | {"bottle": BOTTLE, "metal_plate": METAL_PLATE, "aitex": DATA / "aitex"}
FEW_IMAGE_COUNT, MISLABELED_FRACTION, UPDATE_PHOTO_COUNT = 16, 0.05, 10
FALSE_ALARM_RATE = 0.05

type Row = dict[str, float | None]


def write_manifest(path: Path, samples: Sequence[Sample]) -> Path:
    rows = ((each.image, each.split, each.label, each.masks[0] if each.masks else "", each.group) for each in samples)
    write_csv(path, ("image", "split", "label", "mask", "group"), rows)
    return path


def get_miss_rate(good_scores: np.ndarray, defect_scores: np.ndarray) -> float:
    """Return the miss rate at the point of the ROC curve that has at most `FALSE_ALARM_RATE`."""
    return float(np.mean(defect_scores <= np.quantile(good_scores, 1 - FALSE_ALARM_RATE, method="inverted_cdf")))


def read_scores(directory: Path, excluded: Sequence[Sample] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the good and of the defective test images, without those of `excluded`."""
    with (directory / "predictions.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if not any(row["path"].endswith(each.name) for each in excluded)]
    scores, is_good = np.array([float(row["score"]) for row in rows]), np.array([row["label"] == GOOD for row in rows])
    return scores[is_good], scores[~is_good]


def choose_samples(samples: Sequence[Sample], count: int, seed: int) -> list[Sample]:
    return [samples[index] for index in np.random.default_rng(seed).choice(len(samples), count, replace=False)]


def list_splits(source: Path) -> tuple[list[Sample], list[Sample], list[Sample]]:
    """Return the training samples, the test samples, and the defects that an experiment may learn from."""
    samples = list_source(source).samples
    train, val, test = ([each for each in samples if each.split == split] for split in ("train", "val", "test"))
    return train, test, [each for each in val or test if each.label != GOOD]


def run_training(source: Path, run: Run, flags: Sequence[str]) -> Row:
    seconds, megabytes = measure_process(*DISTILL, "train", "--data", source, "--out", run.directory, *flags)
    test = run.metrics["test"]
    return {name: test[name] for name in ("image_auroc", "aupro", "false_alarm_rate", "miss_rate")} | {
        "misses_at_5%": get_miss_rate(*read_scores(run.directory)),
        "seconds": seconds,
        "megabytes": megabytes,
    }


def measure_accuracy(source: Path, run: Run, seed: int, flags: Sequence[str]) -> Row:
    return run_training(source, run, flags)


def measure_few(source: Path, run: Run, seed: int, flags: Sequence[str]) -> Row:
    train, test, _ = list_splits(source)
    samples = choose_samples(train, FEW_IMAGE_COUNT, seed) + test
    return run_training(write_manifest(run.directory.with_suffix(".csv"), samples), run, flags)


def measure_mislabeled(source: Path, run: Run, seed: int, flags: Sequence[str]) -> Row:
    """Compare with the clean `run`, on the test images that were not added."""
    train, test, defects = list_splits(source)
    added = choose_samples(defects, round(MISLABELED_FRACTION * len(train)), seed)
    samples = choose_samples(train, len(train) - len(added), seed) + [each for each in test if each not in added]
    samples += [replace(each, split="train", label=GOOD, masks=[], group="") for each in added]
    mislabeled_run = Run(run.directory.with_name(f"{run.directory.name}-mislabeled"))
    run_training(source, run, flags)
    row = run_training(write_manifest(run.directory.with_suffix(".mislabeled.csv"), samples), mislabeled_run, flags)
    named = [image["name"] for image in mislabeled_run.metrics["calibration"]["excluded"]]
    return {
        "clean": compute_image_auroc(*read_scores(run.directory, added)),
        "mislabeled": row["image_auroc"],
        "named": fmean(any(name.endswith(each.name) for name in named) for each in added),
        "all_named": len(named) / len(train),
    }


def measure_update(source: Path, run: Run, seed: int, flags: Sequence[str]) -> Row:
    photos = choose_samples(list_splits(source)[2], UPDATE_PHOTO_COUNT, seed)
    updated, manifest = run.directory.with_name(f"{run.directory.name}-updated"), run.directory.with_suffix(".bad.csv")
    write_csv(manifest, ("path", "label"), ((each.image, "bad") for each in photos))
    run_training(source, run, flags)
    seconds, _ = measure_process(*DISTILL, "update", run.directory, manifest, "--out", updated)
    measure_process(*DISTILL, "eval", updated, "--out", updated / "eval")
    before, after = (compute_image_auroc(*read_scores(each, photos)) for each in (run.directory, updated / "eval"))
    return {"before": before, "after": after, "seconds": seconds}


TASKS = {"accuracy": measure_accuracy, "few": measure_few, "mislabeled": measure_mislabeled, "update": measure_update}


def average_rows(rows: Sequence[Row]) -> Row:
    columns = {name: [value for row in rows if (value := row[name]) is not None] for name in rows[0]}
    return {name: fmean(values) if values else None for name, values in columns.items()}


def print_row(title: str, row: Row) -> None:
    print(title, *(f"{name} {value:.4f}" for name, value in row.items() if value is not None), sep="  ", flush=True)


@click.command(help=__doc__)
@click.argument("task", type=click.Choice(list(TASKS)))
@click.argument("names", nargs=-1, type=click.Choice(list(SOURCES)))
@click.option("--seed", "seeds", type=int, multiple=True, default=(0, 1, 2))
@click.option("--arch", default="memory")
@click.option("--out", type=click.Path(path_type=Path), help="Keep the runs here, so that other tasks reuse them.")
def main(task: str, names: tuple[str, ...], seeds: tuple[int, ...], arch: str, out: Path | None) -> None:
    means = []
    for name in names or SUITE:
        rows = []
        for seed in seeds:
            with open_benchmark_directory() as directory:
                run = Run((out or directory) / f"{arch}-{name}-{seed}{'-few' * (task == 'few')}")
                flags = "--arch", arch, "--seed", str(seed), "--wandb", "off"
                rows.append(TASKS[task](SOURCES[name], run, seed, flags))
            print_row(f"{name}, seed {seed}:", rows[-1])
        means.append(average_rows(rows))
        print_row(f"{name}:", means[-1])
    print_row("mean:", average_rows(means))


if __name__ == "__main__":
    main()
