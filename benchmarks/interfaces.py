"""Each job through the command line and the Python API, on generated parts and on ten times as many."""

import json
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import DISTILL, DISTILL_SWEEP, measure_process, open_benchmark_directory
from distill import Run, load, make_config, train
from distill.deployment.evaluate import evaluate_run
from distill.reports.tables import print_table
from shards.images import walk_images
from shards.synthetic import write_demo_dataset
from shards.writer import pack_dataset
from sweeps.driver import run_sweep
from sweeps.plan import Plan
from sweeps.study import read_study

GOOD_IMAGE_COUNT, TEST_IMAGES_PER_LABEL = 40, 5
BASE_SETTINGS = {"arch": "fast", "image.size": 128, "train.steps": 50}
STUDY = {"space": {"model.dropout": [0.05, 0.2]}, "finalists": 0}


class Job(NamedTuple):
    command: list[object]
    function: Callable[[], object]


def create_jobs(source: Path, directory: Path) -> dict[str, Job]:
    pack, run_directory = directory / "shards", directory / "run"
    config_file, study_file = directory / "config.yaml", directory / "study.yaml"
    settings = BASE_SETTINGS | {"data.source": str(pack)}
    config_file.write_text(json.dumps(settings))
    study_file.write_text(json.dumps(STUDY | {"base": settings}))
    return {
        "pack": Job([*DISTILL, "pack", source, pack], lambda: pack_dataset(source, pack)),
        "train": Job(
            [*DISTILL, "train", "--config", config_file, "--out", run_directory],
            lambda: train(make_config(settings), run_directory, quiet=True),
        ),
        "eval": Job([*DISTILL, "eval", run_directory], lambda: evaluate_run(Run(run_directory), None, None, None)),
        "predict": Job(
            [*DISTILL, "predict", run_directory, source, "--out", directory / "predictions"],
            lambda: list(load(run_directory).predict_many(walk_images(source))),
        ),
        "sweep": Job(
            [*DISTILL_SWEEP, study_file, "--out", directory / "sweep"],
            lambda: run_sweep(Plan("study", read_study(study_file), []), directory / "sweep"),
        ),
    }


def time_function(function: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    with redirect_stdout(StringIO()):
        function()
    return time.perf_counter() - started_at


def main() -> None:
    columns: dict[str, list[float]] = {}
    for scale in (1, 10):
        with open_benchmark_directory() as command_directory:
            source = command_directory / "parts"
            write_demo_dataset(source, scale * GOOD_IMAGE_COUNT, scale * TEST_IMAGES_PER_LABEL, seed=7)
            jobs = create_jobs(source, command_directory)
            columns[f"command, {scale}x"] = [measure_process(*job.command)[0] for job in jobs.values()]
            with open_benchmark_directory() as python_directory:
                jobs = create_jobs(source, python_directory)
                columns[f"Python, {scale}x"] = [time_function(job.function) for job in jobs.values()]
    rows = [[name, *(f"{value:.1f}" for value in seconds)] for name, *seconds in zip(jobs, *columns.values())]
    print_table([["seconds", *columns], *rows])


if __name__ == "__main__":
    main()
