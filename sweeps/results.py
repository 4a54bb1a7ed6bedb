"""The files of `evaluate: all`: every trial's metrics on both splits."""

import itertools
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from distill.reports.tables import METRIC_TITLES
from distill.runs import Run
from shards.files import write_csv
from sweeps.calls import list_trial_runs
from sweeps.plan import Plan
from sweeps.state import SweepState, Trial
from sweeps.study import format_cell, shorten_key

RESULTS_FILE = "results.csv"
TABLE_FILE = "results.tex"
TABLE_METRICS = ("image_auroc", "pixel_auroc", "aupro")


def list_evaluated_runs(plan: Plan, state: SweepState) -> list[tuple[Trial, str, int, Run]]:
    """Return the search trial, the dataset's name, the seed and the run of each training that has test metrics."""
    runs = [
        (state.trials[trial.rerun_of or trial.name], dataset_name, seed, run)
        for trial in state.trials.values()
        for dataset_name, seed, run in list_trial_runs(plan, state, trial)
        if run.is_finished
    ]
    return sorted(runs, key=lambda entry: (int(entry[0].name), plan.dataset_names.index(entry[1]), entry[2]))


def write_results_csv(path: Path, keys: list[str], runs: list[tuple[Trial, str, int, Run]]) -> None:
    rows: list[dict[str, Any]] = []
    for trial, dataset_name, seed, run in runs:
        metrics = run.metrics
        for split in ("val", "test"):
            row = {"trial": trial.name, "dataset": dataset_name, "seed": seed, "split": split}
            row |= {key: format_cell(trial.settings.get(key)) for key in keys}
            rows.append(
                row | {name: value for name, value in metrics[split].items() if not isinstance(value, dict | list)}
            )
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_csv(path, columns, ([row.get(column) for column in columns] for row in rows))


def format_test_table(keys: list[str], runs: list[tuple[Trial, str, int, Run]]) -> list[list[str]]:
    """Return a header, and a row of test metrics for each trial and dataset: the mean ± deviation over seeds."""
    rows = [["trial", "dataset", *map(shorten_key, keys), "seeds", *(METRIC_TITLES[name] for name in TABLE_METRICS)]]
    for (trial, dataset_name), entries in itertools.groupby(runs, key=lambda entry: entry[:2]):
        metrics = [run.metrics["test"] for *_, run in entries]
        values = [str(trial.settings.get(key, "-")) for key in keys]
        cells = [_format_mean([entry[name] for entry in metrics]) for name in TABLE_METRICS]
        rows.append([trial.name, dataset_name, *values, str(len(metrics)), *cells])
    return rows


def _format_mean(values: list[Any]) -> str:
    if None in values:
        return "-"
    return f"{fmean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")
