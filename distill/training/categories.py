"""`train --category all`: one run for each category of a dataset."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from distill import distributed
from distill.config import Config
from distill.reports.tables import METRIC_TITLES, format_number, print_table
from distill.runs import Run
from distill.signals import StoppedError
from shards.cache import list_categories
from shards.dataset import ALL
from shards.errors import UserError
from shards.files import (
    OUTPUT_MARKER,
    create_numbered_directory,
    lock_directory,
    read_json,
    require_empty_directory,
    write_csv,
    write_json,
)

SUMMARY_FILE = "summary.csv"
MARKER_CONTENT = {"command": "train --category all"}


def list_requested_categories(config: Config) -> list[str]:
    """Return the categories that `config` requests a run for, or [] if it is the config of one run."""
    if config.data.category != ALL:
        return []
    categories = list_categories(config.data.source, config.data.pack_options)
    if ALL in categories:
        return []
    for category in categories:
        if not category:
            raise UserError(f"{config.data.source}: has images without a category. Remove --category all.")
        if category.startswith(".") or category == SUMMARY_FILE or Path(category).name != category:
            raise UserError(f"The category '{category}' cannot name a directory. Train it with --category NAME.")
    return sorted(categories)


def train_categories(
    config: Config, categories: list[str], output_directory: Path | None, train_category: Callable[[str, Path], Run]
) -> None:
    """Call `train_category` for each category, also after one has failed, and print a summary."""
    with ExitStack() as stack:
        directory = distributed.run_on_rank_zero(lambda: _open_directory(config, output_directory, stack))
        runs, errors = {}, []
        for category in categories:
            try:
                runs[category] = train_category(category, directory / category)
            except StoppedError:
                raise StoppedError(f"Stopped in {category}. Repeat the command with --out {directory}.") from None
            except UserError as error:
                errors.append(f"{category}: {error}")
        if runs:
            distributed.run_on_rank_zero(lambda: _write_summary(directory, categories, runs))
    if errors:
        raise UserError("\n  ".join([f"{len(errors)} of {len(categories)} categories failed.", *errors]))


def _open_directory(config: Config, requested: Path | None, stack: ExitStack) -> Path:
    directory = requested or create_numbered_directory(Path("runs"), f"{config.arch}-{ALL}")
    marker = directory / OUTPUT_MARKER
    if not marker.is_file() or read_json(marker) != MARKER_CONTENT:
        require_empty_directory(directory)
    stack.enter_context(lock_directory(directory))
    write_json(marker, MARKER_CONTENT)
    return directory


def _write_summary(directory: Path, categories: list[str], runs: dict[str, Run]) -> None:
    """Write and print the test metrics. A mean needs a value from every category."""
    metrics = {category: run.metrics["test"] for category, run in runs.items()}
    rows: list[list[Any]] = [
        [category, *(metrics.get(category, {}).get(name) for name in METRIC_TITLES)] for category in categories
    ]
    _, *columns = zip(*rows)
    rows.append(["mean", *(None if None in column else fmean(column) for column in columns)])
    write_csv(directory / SUMMARY_FILE, ["category", *METRIC_TITLES], rows)
    print()
    print_table([["test", *METRIC_TITLES.values()], *([name, *map(format_number, values)] for name, *values in rows)])
    if any(run.metrics["generated_data"] for run in runs.values()):
        print("These models were trained on generated parts. Their metrics say nothing about real ones.")
    print(f"Summary: {directory / SUMMARY_FILE}. Each category's directory has its report.html.", flush=True)
