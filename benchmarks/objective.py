"""How the validation objective ranks settings against real test defects, at each early-stopping rung and at the end.

`python -m benchmarks.objective --seconds 230` trains on the suite without Ray, and appends one JSON line for each run
to $OUT/objective.jsonl. Without a GPU, add `--scale cpu --processes 2`. `objective_summary` reads that file.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from benchmarks.candidate_defects import EDGE_DEFECT_TYPES, GENERATORS, draw_defect
from benchmarks.common import DATA, MAGNETIC_TILE
from distill import Run, make_config, train
from distill.config import Config
from distill.device import get_device
from distill.evaluation.evaluator import Validator, score_split
from distill.evaluation.objective import compute_objective
from distill.inference.scorer import Scorer
from distill.models import Model
from distill.models.base import Size
from distill.settings import Settings
from distill.signals import StoppedError
from distill.training.step import recompute_batch_norm_stats
from distill.training.trainer import Trainer
from shards.loader import ResizedImageDataset
from shards.synthetic import DEFECT_TYPES, add_synthetic_defect
from sweeps.feature_cache import cache_teacher_features
from sweeps.launcher import load_frozen_module

RUNGS = (0.2, 0.6, 1.0)
DATASETS = {name: DATA / "suite" / name for name in ("screw", "capsule", "fryum", "solar")} | {"tile": MAGNETIC_TILE}
BASE_SETTINGS: Settings = {"preset": "small", "image.tiles": [1, 1], "wandb.mode": "off"}
TINY_SETTINGS: Settings = {"image.size": 64, "train.steps": 5, "train.batch_size": 2}
STRUCTURAL_POINT: Settings = {"arch": "bsdrd", "model.detail": False}
LARGE_TEACHER, LARGE_ENCODER = {"model.teacher": "wide_resnet50_2.tv_in1k"}, {"model.encoder": "facebook/vit-mae-base"}
POINTS: list[Settings] = [  # MST's come first, because BSDRD's wait for the structural student
    *({"arch": "mst", "model.mask_ratio": ratio} for ratio in (0.4, 0, 0.8)),
    {"arch": "bsdrd"},
    *({"arch": "bsdrd", f"model.lambda{number}": value} for number in (3, 2) for value in (0.02, 5)),
    {"arch": "mst", **LARGE_TEACHER},
    {"arch": "mst", **LARGE_ENCODER},
    *({"arch": "bsdrd", "model.lambda1": value} for value in (0.1, 10)),
    *({"arch": "mst", "model.mask_ratio": ratio} for ratio in (0.2, 0.6)),
    *({"arch": "mst", "optim.lr": rate} for rate in (2e-4, 5e-3)),
    {"arch": "mst", **LARGE_TEACHER, **LARGE_ENCODER},
]
# What two cores can afford: a narrow teacher, shorter runs and fewer settings.
CPU_SETTINGS: Settings = {"model.teacher": "mobilenetv3_small_100.lamb_in1k", "train.batch_size": 4}
CPU_SETTINGS |= {"augment.flip": False, "augment.min_area": 1}
CPU_SETTINGS_BY_ARCH: dict[str, Settings] = {
    "bsdrd": CPU_SETTINGS | {"train.steps": 200, "optim.lr": 0.02, "optim.betas": (0.8, 0.95)},
    "mst": CPU_SETTINGS | {"train.steps": 100, "image.size": 128},
}
CPU_POINTS: list[Settings] = [
    {"arch": "mst", "model.mask_ratio": 0.4},
    *POINTS[3:8],
    *POINTS[1:3],
    {"arch": "mst", "model.teacher": "resnet18.tv_in1k"},
]
DEFECTS_PER_TYPE = {"gpu": 32, "cpu": 10, "tiny": 1}


@dataclass
class Task:
    dataset: str
    seed: int
    point: Settings
    directory: Path
    structural_directory: Path
    scale: str


class Recorder:
    """A trainer's callback, which measures the model at each rung."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.rungs: list[dict[str, Any]] = []

    def __call__(self, trainer: Trainer) -> None:
        if trainer.step not in {round(rung * trainer.step_count) for rung in RUNGS}:
            return
        started_at, is_last = time.monotonic(), trainer.step == trainer.step_count
        with nullcontext() if is_last else recompute_batch_norm_stats(trainer.data):
            self.rungs.append(self._measure(trainer) | {"seconds": time.monotonic() - started_at})
        trainer.data.model.train()
        if is_last:
            raise StoppedError("No checkpoint is needed.")

    def _measure(self, trainer: Trainer) -> dict[str, Any]:
        dataset, geometry = trainer.data.images.dataset, trainer.data.images.geometry
        scorer = Scorer(trainer.data.model, geometry, trainer.config).to(trainer.data.device)
        validator = Validator(scorer, ResizedImageDataset(dataset, "val", geometry))
        good_canvases = validator.images.read_images(validator.good_indices)
        row: dict[str, Any] = {"step": trainer.step}
        if self.task.scale != "cpu" or trainer.step == trainer.step_count:
            row["validation"] = compute_objective(validator)
            test_results = score_split(scorer, ResizedImageDataset(dataset, "test", geometry))
            row["test"] = test_results.compute_objective()
            row["test_scores"] = [round_values(scores) for scores in test_results.get_scores()]
        else:
            validator.fit_normalization()
        key = self.task.dataset, geometry.size
        if key not in _defects_by_dataset:
            _defects_by_dataset[key] = create_defects(good_canvases, DEFECTS_PER_TYPE[self.task.scale])
        row["normalization"] = [scorer.mean.tolist(), scorer.std.tolist()]
        return row | score_defects(scorer, good_canvases, *_defects_by_dataset[key])


_defects_by_dataset: dict[tuple[str, Size], tuple[np.ndarray, np.ndarray]] = {}


def create_defects(good_canvases: np.ndarray, count_per_type: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the canvases and masks of every candidate defect, ordered by type and then by number."""
    defects = []
    for type_index, defect_type in enumerate([*GENERATORS, *DEFECT_TYPES]):
        for number in range(count_per_type):
            rng = np.random.default_rng([type_index, number])
            strength, size = rng.uniform(0.3, 1), 0.015 * 5 ** rng.uniform()
            canvas = good_canvases[int(rng.uniform() * len(good_canvases))]
            if defect_type in DEFECT_TYPES:
                defects.append(add_synthetic_defect(canvas, defect_type, rng, strength - 0.15))
            else:
                opacity = 1 if defect_type in EDGE_DEFECT_TYPES else strength
                defects.append(draw_defect(canvas, defect_type, rng, opacity, size))
    canvases, masks = zip(*defects)
    return np.stack(canvases), np.stack(masks)


def score_canvases(scorer: Scorer, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
    starts = range(0, len(canvases), scorer.batch_size)
    scores, maps = zip(*(scorer.score_on_device(canvases[start : start + scorer.batch_size]) for start in starts))
    return torch.cat(scores), torch.cat(maps).flatten(1)


def score_defects(scorer: Scorer, good_canvases: np.ndarray, canvases: np.ndarray, masks: np.ndarray) -> dict[str, Any]:
    """Return each image's score, and for each defect its peak, its mean and its AUPRO against the good pixels."""
    good_scores, good_maps = score_canvases(scorer, good_canvases)
    scores, maps = score_canvases(scorer, canvases)
    weights = torch.from_numpy(masks).to(scorer.device).flatten(1).float()
    weights /= weights.sum(1, keepdim=True)
    good_pixels = good_maps.flatten()[::7].sort().values
    false_positive_rates = 1 - torch.searchsorted(good_pixels, maps) / len(good_pixels)
    return {
        "good_scores": round_values(good_scores),
        "defect_scores": round_values(scores),
        "defect_peaks": round_values(maps.masked_fill(weights == 0, -99).amax(1)),
        "defect_means": round_values((maps * weights).sum(1)),
        "defect_aupros": round_values(((1 - false_positive_rates / 0.3).clamp(min=0) * weights).sum(1)),
    }


def round_values(values: Tensor | np.ndarray) -> list[float]:
    return [round(value, 3) for value in values.tolist()]


def prepare_model(task: Task, config: Config, model: Model) -> None:
    """Share the structural student and the teacher's features as a sweep does."""
    if model.list_independent_modules(model.options):
        while not task.structural_directory.with_suffix(".ended").exists():
            time.sleep(0.2)
        load_frozen_module(model, "structural", Run(task.structural_directory))
    if get_device().type == "cpu":
        cache_teacher_features(model, config.image.size, task.directory.parent / "features")


def run_task(task: Task) -> dict[str, Any]:
    torch.set_num_threads(2 if task.scale == "gpu" else 1)
    cv2.setNumThreads(1)
    source = "demo" if task.scale == "tiny" else str(DATASETS[task.dataset])
    scale_settings = {"gpu": {}, "cpu": CPU_SETTINGS_BY_ARCH[task.point["arch"]], "tiny": TINY_SETTINGS}[task.scale]
    config = make_config(BASE_SETTINGS | scale_settings | task.point | {"data.source": source, "seed": task.seed})
    recorder, started_at, cpu_started_at = Recorder(task), time.monotonic(), time.process_time()
    row: dict[str, Any] = {"dataset": task.dataset, "seed": task.seed, "point": task.point, "rungs": recorder.rungs}
    is_structural = task.point == STRUCTURAL_POINT
    try:
        with suppress(StoppedError):
            train(
                config,
                task.directory,
                quiet=True,
                finish=False,
                callbacks=[] if is_structural else [recorder],
                prepare_model=partial(prepare_model, task, config),
            )
    except Exception:
        row["error"] = traceback.format_exc()[-1500:]
    task.directory.with_suffix(".ended").touch()
    torch.cuda.empty_cache()
    return row | {"seconds": time.monotonic() - started_at, "cpu_seconds": time.process_time() - cpu_started_at}


def list_tasks(directory: Path, scale: str) -> list[Task]:
    """Return the tasks in order of importance, since the deadline may end the list early."""
    *suite, other_dataset = DATASETS
    rounds = {
        "gpu": [(0, suite), (0, [other_dataset]), (1, suite), (2, suite)],
        "cpu": [(0, [dataset]) for dataset in reversed(suite)],
        "tiny": [(0, ["demo"])],
    }
    points = {"gpu": POINTS, "cpu": CPU_POINTS, "tiny": [POINTS[0], POINTS[3]]}
    return [
        Task(dataset, seed, point, directory / f"{dataset}-{seed}-{index}", directory / f"{dataset}-{seed}-0", scale)
        for seed, datasets in rounds[scale]
        for index, point in enumerate([STRUCTURAL_POINT, *points[scale]])
        for dataset in datasets
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="the deadline, at which unfinished runs are lost")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--skip", type=int, default=0, help="the number of runs that an earlier call has finished")
    parser.add_argument("--scale", choices=DEFECTS_PER_TYPE, default="gpu", help="tiny rehearses on generated parts")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    results_file = Path(os.environ.get("OUT", "."), "objective.jsonl")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, context.Pool(arguments.processes) as pool:
        tasks = list_tasks(Path(directory), arguments.scale)
        remaining = tasks[arguments.skip :]
        needed = {task.structural_directory for task in remaining}
        repeated = [task for task in tasks[: arguments.skip] if task.directory in needed]
        rows = pool.imap_unordered(run_task, repeated + remaining)
        with suppress(multiprocessing.TimeoutError, StopIteration):
            while True:
                row = rows.next(max(0, deadline - time.monotonic()))
                with results_file.open("a") as file:
                    print(json.dumps(row, separators=(",", ":")), file=file)
                result = row.get("error") or [round(rung["test"]["image_auroc"], 3) for rung in row["rungs"][-1:]]
                print(
                    row["dataset"], row["seed"], *row["point"].values(), f"{row['seconds']:.0f} s", result, flush=True
                )


if __name__ == "__main__":
    main()
