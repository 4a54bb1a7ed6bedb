"""Sweeps: the default search against a full grid of release 0.1.0 (`cost`), and a minimal trial's time (`overhead`).

STEPS sets the length of the trials of `cost`.
"""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median, stdev

from benchmarks.common import BOTTLE, measure_process, run_benchmarks
from distill import Run, make_config, train
from distill.runs import read_json_lines
from distill.settings import Settings

ROOT = Path(__file__).parent.parent
RELEASE_COMMIT = "e4ad4cb"
BASE_SETTINGS: Settings = {
    "format": 1,  # the release's variant of BSDRD
    "arch": "bsdrd",
    "preset": "small",
    "image.size": 96,
    "train.steps": int(os.environ.get("STEPS", 60)),
    "train.batch_size": 4,
    "train.validate_at": [1],  # neither sweep stops a trial early
    "data.source": str(BOTTLE),
}
SPACE = {"model.lambda1": [0.1, 1.1, 10], "model.lambda2": [0.02, 0.6, 5], "model.lambda3": [0.02, 0.8, 5]}


def run_study(directory: Path, study: dict[str, object], checkout: Path = ROOT) -> tuple[float, list[dict[str, str]]]:
    """Sweep into `directory` with the code in `checkout`. Return the wall time and the rows of trials.csv."""
    study_file = directory.with_suffix(".yaml")
    study_file.write_text(json.dumps(study | {"finalists": 0}))
    python = "env", "-C", checkout, f"PYTHONPATH={checkout}", sys.executable
    seconds, _ = measure_process(*python, "-m", "sweeps.run", study_file, "--out", directory)
    with (directory / "trials.csv").open(encoding="utf-8-sig") as file:
        return seconds, list(csv.DictReader(file))


def extract_release(directory: Path) -> Path:
    directory.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE_COMMIT], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory


def get_point(row: dict[str, str]) -> tuple[float, ...]:
    return tuple(float(row[key]) for key in SPACE)


def print_sweep(directory: Path, seconds: float, rows: list[dict[str, str]]) -> None:
    winner, test_auroc = rows[0], Run(directory / "winner").metrics["test"]["image_auroc"]
    print(
        f"{directory.name}: {len(rows)} trials in {seconds:.0f} s. The winner, {get_point(winner)}, "
        f"has an objective of {float(winner['objective']):.4f} and a test image AUROC of {test_auroc:.3f}.",
        flush=True,
    )


def measure_cost(directory: Path) -> None:
    choices = {key: {"choice": values} for key, values in SPACE.items()}
    search_seconds, search_rows = run_study(directory / "search", {"base": BASE_SETTINGS, "space": choices})
    print_sweep(directory / "search", search_seconds, search_rows)
    release = extract_release(directory / "release")
    grid_seconds, grid_rows = run_study(directory / "grid", {"base": BASE_SETTINGS, "space": SPACE}, release)
    print_sweep(directory / "grid", grid_seconds, grid_rows)

    seed_objectives = [float(search_rows[0]["objective"])]
    for seed in (1, 2):
        config = make_config({"seed": seed, "train.validate_at": [1]}, directory / "search/best.yaml")
        run = train(config, directory / f"seed-{seed}", quiet=True, finish=False)
        seed_objectives.append(read_json_lines(run.validation_file)[-1]["objective"])
    # The release splits the data differently, so the search's winner is judged by its objective in the grid.
    objectives = {get_point(row): float(row["objective"]) for row in grid_rows}
    gap = max(objectives.values()) - objectives[get_point(search_rows[0])]
    print(f"The grid's median objective is {median(objectives.values()):.4f}.")
    print(
        f"The search took {search_seconds / grid_seconds:.3f} of the grid's time, and is {gap:.4f} below its best. "
        f"The standard deviation between seeds is {stdev(seed_objectives):.4f}."
    )


def measure_overhead(directory: Path) -> None:
    """Print the time between the ends of trials that train one step on tiny images, on one worker."""
    base = BASE_SETTINGS | {"arch": "rd", "image.size": 64, "train.steps": 1, "train.batch_size": 2}
    space = {"optim.lr": [number / 1000 for number in range(1, 13)]}
    run_study(directory / "sweep", {"base": base, "space": space, "resources": {"cpus": 2}})
    end_times = sorted(file.stat().st_mtime for file in directory.glob("sweep/trials/*/trial.json"))
    print(f"a whole one-step trial: {(end_times[-1] - end_times[0]) / (len(end_times) - 1):.2f} s")


if __name__ == "__main__":
    run_benchmarks(cost=measure_cost, overhead=measure_overhead)
