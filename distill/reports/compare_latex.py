"""The tables of `distill compare` as one LaTeX table: a block for each category, with a row for each model."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from distill.config import get_unused_keys
from distill.reports.compare_cost import COST_TITLES, LATENCY, describe_latency, format_cost
from distill.reports.compare_entries import Entry
from distill.reports.compare_names import format_setting
from distill.reports.compare_table import Cell, Table, get_metric_title
from shards.samples import DEMO

MAX_SETTING_COLUMNS = 8
ERROR_METRICS = ("false_alarm_rate", "miss_rate")  # lower is better
# Braces keep a preceding `\\` or rule from reading `[` or `*` as its argument.
ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def escape_latex(text: str) -> str:
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    escaped_text = printable_text.translate(str.maketrans(ESCAPES))
    return re.sub(r"-(?=-)", "-{}", escaped_text)  # `--` is a ligature


def format_latex_table(entries: list[Entry], tables: dict[str, Table]) -> str:
    label_titles, labels_by_model = _build_labels(entries)
    header = ["dataset", *label_titles, *map(get_metric_title, tables)]
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_build_caption(entries)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'l' if len(label_titles) == 1 else 'c' * len(label_titles)}{'r' * len(tables)}}}",
        r"\toprule",
        _format_row([escape_latex(title) for title in header]),
    ]
    for block in zip(*tables.values()):  # one category's cells, by metric
        lines += [r"\midrule", *_format_block(dict(zip(tables, block)), labels_by_model)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _build_labels(entries: list[Entry]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the titles of the columns that identify a model, and each model's cells in them.

    The variants of one architecture get a column for each varied setting, as in an ablation table.
    """
    models = {entry.model: entry for entry in entries}
    keys = list(entries[0].varied_settings)
    labels = {name: _format_settings(entry) for name, entry in models.items()}
    is_one_family = len({(entry.settings["arch"], entry.is_pooled) for entry in entries}) == 1
    are_labels_distinct = len(set(map(tuple, labels.values()))) == len(models)
    if is_one_family and are_labels_distinct and 0 < len(keys) <= MAX_SETTING_COLUMNS and not entries[0].given_name:
        return [key.removeprefix("model.") for key in keys], labels
    return ["model"], {name: [escape_latex(name)] for name in models}


def _format_settings(entry: Entry) -> list[str]:
    """A setting that has no effect on the entry's model gets an empty cell."""
    unused_keys = get_unused_keys(entry.config) if entry.config else set()
    return ["" if key in unused_keys else _format_setting(value) for key, value in entry.varied_settings.items()]


def _format_setting(value: Any) -> str:
    if isinstance(value, bool):
        return r"$\surd$" if value else r"$\times$"
    return escape_latex(format_setting(value))


def _format_block(cells_by_metric: dict[str, list[Cell]], labels_by_model: dict[str, list[str]]) -> Iterator[str]:
    best_means = {metric: _find_best_mean(metric, cells) for metric, cells in cells_by_metric.items()}
    for index, cells in enumerate(zip(*cells_by_metric.values())):
        values = [_format_cell(metric, cell, best_means[metric]) for metric, cell in zip(cells_by_metric, cells)]
        category = "" if index else escape_latex(cells[0].category)
        yield _format_row([category, *labels_by_model[cells[0].model], *values])


def _find_best_mean(metric: str, cells: list[Cell]) -> float | None:
    """Return the best mean as it is printed, or None if all are equal."""
    means = {round(cell.mean, 3) for cell in cells if cell.mean is not None}
    return (min if metric in ERROR_METRICS else max)(means) if len(means) > 1 else None


def _format_cell(metric: str, cell: Cell, best_mean: float | None) -> str:
    if cell.mean is None:
        return "--"
    if metric in COST_TITLES:
        return format_cost(metric, cell.mean)
    text = rf"\textbf{{{cell.mean:.3f}}}" if round(cell.mean, 3) == best_mean else f"{cell.mean:.3f}"
    if cell.std is not None:
        text += rf" $\pm$ {cell.std:.3f}"
    return f"{text} ($n={cell.runs}$)" if cell.absent_runs else text


def _build_caption(entries: list[Entry]) -> str:
    archs = ", ".join(dict.fromkeys(entry.settings["arch"] for entry in entries))
    seed_count = len({entry.seeds for entry in entries})
    spread = rf"as mean $\pm$ standard deviation over {seed_count} seeds" if seed_count > 1 else "from one seed"
    sentences = [f"Test metrics of {escape_latex(archs)}, {spread}."]
    is_small = [entry.settings["preset"] == "small" for entry in entries]
    if any(is_small):
        sentences.append(
            rf"{'All' if all(is_small) else 'Some'} models use the \texttt{{small}} preset, which is sized for a CPU, "
            "so the metrics are not comparable to published ones."
        )
    schedules = {(entry.settings["train.steps"], *entry.settings["image.size"]) for entry in entries}
    is_trained = all(entry.config and "train.steps" not in get_unused_keys(entry.config) for entry in entries)
    step_count, height, width = schedules.pop()
    if step_count and is_trained and not schedules:
        sentences.append(rf"Each trains for {step_count} steps at ${height} \times {width}$ pixels.")
    if any(entry.settings["data.source"] == DEMO for entry in entries):
        sentences.append("Generated parts say nothing about real ones.")
    if any(LATENCY in entry.metrics for entry in entries):
        sentences.append(escape_latex(describe_latency()))
    return " ".join(sentences)
