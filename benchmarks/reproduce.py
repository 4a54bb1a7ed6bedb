"""The papers' protocols on the available datasets, with our metrics beside the published ones.

published.csv holds MST's Tables 1-5 and the metrics in BSDRD's text, whose own tables are not in our copy.
"""

import csv
import shlex
import subprocess
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click

from benchmarks.common import DISTILL
from distill.cli.options import PATH, run_command
from distill.evaluation.metrics import METRIC_NAMES
from distill.reports.tables import METRIC_TITLES, format_number, print_table
from distill.runs import Run
from shards.errors import UserError
from shards.sources.common import find_subdirectory

# BSDRD averages three random splits by image, each with a validation set.
SPLIT_COUNT = 3
BY_IMAGE_FLAGS = ["--set", "data.by_image=true", "--set", "data.val_fraction=0.1"]
PAPER_ARCHS = ("mst", "mmr", "bsdrd", "rd")


class Protocol(NamedTuple):
    published: dict[str, str]
    runs: dict[Path, list[str]]  # the flags of `distill train`, by run directory


def find_protocols(data_directory: Path, output_directory: Path, archs: tuple[str, ...]) -> list[Protocol]:
    """Return the rows of published.csv whose dataset is in `data_directory`, with their runs."""
    with Path(__file__).with_name("published.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["arch"] in (archs or PAPER_ARCHS)]
    rows = [row for row in rows if not (row["domain"] or row["variant"] or row["category"] == "mean")]
    protocols = []
    for row in rows:
        source = find_subdirectory(data_directory, row["dataset"])
        if source and row["category"]:
            source = find_subdirectory(source, row["category"].lower())
        if source:
            protocols.append(Protocol(row, list_runs(row, source.absolute(), output_directory.absolute())))
    if not protocols:
        dataset_names = sorted({f"{row['dataset']}/" for row in rows})
        raise UserError(f"{data_directory}: holds none of {', '.join(dataset_names)}.")
    return protocols


def list_runs(row: dict[str, str], source: Path, output_directory: Path) -> dict[Path, list[str]]:
    has_official_split = bool(row["category"])
    runs = {}
    for seed in range(1 if has_official_split else SPLIT_COUNT):
        directory = output_directory / f"{row['arch']}-{source.name}-{seed}"
        flags = ["--arch", row["arch"], "--preset", "paper", "--data", str(source), "--out", str(directory)]
        runs[directory] = flags if has_official_split else [*flags, *BY_IMAGE_FLAGS, "--set", f"data.split_seed={seed}"]
    return runs


def compute_mean_metric(runs: list[Run], name: str) -> float | None:
    """Return the mean test metric, or None if a run lacks it. As in the papers, AeBAD is the mean over its domains."""
    if not all(run.is_finished for run in runs):
        return None
    values = []
    for run in runs:
        test_metrics = run.metrics["test"]
        values += [metrics[name] for metrics in test_metrics["by_domain"].values() or [test_metrics]]
    return None if None in values else fmean(values)


def build_table(protocols: list[Protocol]) -> list[list[str]]:
    header = ["data", "model", "runs"]
    for name in METRIC_NAMES[:3]:
        header += [METRIC_TITLES[name], "published"]
    rows = [header]
    for published, run_flags in protocols:
        runs = [Run(directory) for directory in run_flags]
        finished_count = sum(run.is_finished for run in runs)
        row = [published["category"] or published["dataset"], published["arch"], f"{finished_count} of {len(runs)}"]
        for name in METRIC_NAMES[:3]:
            row += [format_number(compute_mean_metric(runs, name)), published[name] or "-"]
        rows.append(row)
    return rows


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("data", type=PATH)
@click.argument("flags", nargs=-1)
@click.option("--out", "output_directory", type=PATH, default="runs/reproduce", help="Unfinished runs there continue.")
@click.option("--arch", "archs", type=click.Choice(PAPER_ARCHS), multiple=True, help="Only this model.")
@click.option("--slurm", is_flag=True, help="Submit the runs as one array, and wait for it.")
def reproduce_papers(
    data: Path, flags: tuple[str, ...], output_directory: Path, archs: tuple[str, ...], slurm: bool
) -> int:
    """DATA holds mvtec/, mpdd/, aebad/, magnetic-tile/ or aitex/. FLAGS, such as --steps, depart from the protocol."""
    protocols = find_protocols(data, output_directory, archs)
    tasks = [[*arguments, *flags] for protocol in protocols for arguments in protocol.runs.values()]
    if slurm:
        output_directory.mkdir(parents=True, exist_ok=True)
        task_file = output_directory / "tasks.txt"
        task_file.write_text("".join(f"{shlex.join(task)}\n" for task in tasks))
        script = Path(__file__).with_name("reproduce.sbatch")
        subprocess.run(["sbatch", "--wait", f"--array=1-{len(tasks)}", script, task_file])
    else:
        for task in tasks:
            subprocess.run([*DISTILL, "train", *task])
    print_table(build_table(protocols))
    if flags:
        print(f"These runs depart from the papers' protocols: {shlex.join(flags)}")
    return int(not all(Run(directory).is_finished for protocol in protocols for directory in protocol.runs))


if __name__ == "__main__":
    run_command(reproduce_papers)
