"""`distill compare`: a table of categories by models for each metric, as text, Markdown, CSV or LaTeX."""

import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

from distill.evaluation.metrics import METRIC_NAMES, PRECISION_METRIC_NAMES
from distill.reports.compare_cost import COST_TITLES, LATENCY, add_costs, describe_latency
from distill.reports.compare_entries import Entry, read_entries
from distill.reports.compare_latex import format_latex_table
from distill.reports.compare_names import name_datasets, name_models
from distill.reports.compare_table import Cell, Table, build_table, get_metric_title
from distill.reports.tables import print_table
from shards.errors import UserError, format_suggestion
from shards.files import create_csv_writer, write_text

DEFAULT_METRICS = ("image_auroc", "pixel_auroc", "aupro", *COST_TITLES)
MAX_TEXT_COLUMNS = 4  # of models; with more, and fewer categories, the models are the rows
ALL_METRICS = (*METRIC_NAMES, *PRECISION_METRIC_NAMES, *COST_TITLES)


@dataclass
class Comparison:
    entries: list[Entry]
    tables: dict[str, Table]  # by metric
    notes: list[str]

    @classmethod
    def read(cls, paths: Sequence[Path], metrics: Sequence[str] = (), names: Sequence[str] = ()) -> Self:
        """Read the results under `paths`, and measure their models if `metrics` has a cost."""
        metrics = metrics or DEFAULT_METRICS
        for metric in metrics:
            if metric not in ALL_METRICS:
                suggestion = format_suggestion(metric, ALL_METRICS)
                raise UserError(f"Unknown metric '{metric}'.{suggestion} Metrics: {', '.join(ALL_METRICS)}.")
        entries, notes = read_entries(paths, names)
        if not entries:
            cause = notes[0] if notes else f"{paths[0]}: has no run"
            raise UserError(f"Found no run to compare. {cause.rstrip('.')}.")
        name_datasets(entries)
        name_models(entries)
        notes += add_costs(entries, metrics)
        notes += [
            f"{directory}: an older release stored no {metric}. Compare the output of `distill eval` instead."
            for metric in metrics
            if metric in PRECISION_METRIC_NAMES
            for directory in dict.fromkeys(e.directory for e in entries if e.metrics and metric not in e.metrics)
        ]
        return cls(entries, {metric: build_table(entries, metric) for metric in metrics}, notes)

    def format_latex(self) -> str:
        return format_latex_table(self.entries, self.tables)

    def print(self, output_format: str) -> None:
        """Notes go to stderr if the format is one that a program reads."""
        if output_format == "csv":
            _print_csv(self.tables)
        elif output_format == "latex":
            print(self.format_latex(), end="")
        else:
            _print_tables(self.tables, output_format)
        has_latency = output_format != "latex" and any(LATENCY in entry.metrics for entry in self.entries)
        for note in [describe_latency(), *self.notes] if has_latency else self.notes:
            text = _escape_markdown(note) if output_format == "markdown" else note
            print(text, file=sys.stderr if output_format in ("csv", "latex") else sys.stdout)


def write_latex_table(paths: Sequence[Path], output_file: Path) -> None:
    """Write what `distill compare PATHS --format latex` prints."""
    write_text(output_file, Comparison.read(paths).format_latex())


def _print_csv(tables: dict[str, Table]) -> None:
    write_row = create_csv_writer(sys.stdout, ["metric", *(field.name for field in fields(Cell))])
    for metric, table in tables.items():
        for cell in itertools.chain.from_iterable(table):
            write_row([metric, *asdict(cell).values()])


def _print_tables(tables: dict[str, Table], output_format: str) -> None:
    print_rows = _print_markdown if output_format == "markdown" else print_table
    for metric, table in tables.items():
        header = [get_metric_title(metric, "test "), *(cell.model for cell in table[0])]
        rows = [[cells[0].category, *(cell.format(metric) for cell in cells)] for cells in table]
        is_too_wide = output_format == "text" and len(table[0]) > max(MAX_TEXT_COLUMNS, len(table))
        print_rows(list(zip(header, *rows)) if is_too_wide else [header, *rows])
        print()


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]])", r"\\\1", text)


def _print_markdown(rows: Sequence[Sequence[str]]) -> None:
    header, *body = rows
    for row in [header, ["---"] * len(header), *body]:
        print(f"| {' | '.join(map(_escape_markdown, row))} |")
