"""The figures of `distill compare`: overlaid ROC and PRO curves, and heat maps of images by models."""

import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from distill.evaluation.curves import CURVE_RATES
from distill.reports.compare_entries import Entry
from distill.reports.compare_table import get_metric_title
from shards.files import atomic_write

FIGURE_FORMATS = ("pdf", "png")
STYLE = {"font.size": 9, "text.parse_math": False, "pdf.fonttype": 42}  # publishers refuse Type 3 fonts
LINE_STYLES = ("-", "--", ":", "-.")
COLOR_COUNT = 10
# curve: (the metric that is its area, x label, y label)
CURVES = {
    "roc": ("image_auroc", "false-positive rate of images", "true-positive rate"),
    "pro": ("aupro", "false-positive rate of pixels", "per-region overlap"),
}
CELL_INCHES = 1.7
LABEL_WIDTH = 24  # characters


@contextmanager
def _open_figure(stem: Path, size: tuple[float, float]) -> Iterator[Figure]:
    """Yield a figure, and save it as `stem` in each of `FIGURE_FORMATS`."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        yield (figure := Figure(figsize=size))
        for suffix in FIGURE_FORMATS:
            with atomic_write(stem.with_name(f"{stem.name}.{suffix}")) as temporary:
                figure.savefig(temporary, format=suffix, dpi=160, bbox_inches="tight")


def draw_curves(stem: Path, curve: str, entries_by_model: dict[str, list[Entry]], title: str) -> None:
    """Draw each model's mean `curve` over seeds, with their range as a band. Draw nothing if no model has it."""
    metric, x_label, y_label = CURVES[curve]
    rates = CURVE_RATES[curve]
    if not any(curve in (entry.curves or {}) for entries in entries_by_model.values() for entry in entries):
        return
    with _open_figure(stem, (4, 3.4)) as figure:
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, title=title, ylim=(0, 1.01))
        lines, labels = [], []
        for index, (model, entries) in enumerate(entries_by_model.items()):
            pairs = [(e.curves[curve], e.metrics[metric]) for e in entries if e.curves and curve in e.curves]
            if not pairs:
                continue
            values, areas = map(np.array, zip(*pairs))
            color, line_style = f"C{index % COLOR_COUNT}", LINE_STYLES[index // COLOR_COUNT % len(LINE_STYLES)]
            lines += axes.plot(np.r_[0, rates], np.r_[0, values.mean(0)], color=color, linestyle=line_style)
            axes.fill_between(rates, values.min(0), values.max(0), color=color, alpha=0.12, linewidth=0)
            labels.append(f"{model} ({areas.mean():.3f})")
        axes.margins(x=0.01)
        axes.legend(
            lines,
            labels,
            title=f"model ({get_metric_title(metric)})",
            alignment="left",
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            frameon=False,
        )


def draw_grid(stem: Path, column_titles: Sequence[str], rows: Sequence[tuple[str, list[np.ndarray]]]) -> None:
    """Draw `rows`, each a title and one uint8 RGB image for each column."""
    heights = [max(0.25, min(2, images[0].shape[0] / images[0].shape[1])) for _, images in rows]
    with _open_figure(stem, (CELL_INCHES * len(column_titles), CELL_INCHES * sum(heights))) as figure:
        layout = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.03, "hspace": 0.03}
        grid = figure.subplots(len(rows), len(column_titles), squeeze=False, height_ratios=heights, gridspec_kw=layout)
        for row_axes, (title, images) in zip(grid, rows):
            row_axes[0].set_ylabel(textwrap.fill(title, LABEL_WIDTH), rotation=0, ha="right", va="center")
            for axes, image in zip(row_axes, images, strict=True):
                axes.imshow(image)
                axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, title in zip(grid[0], column_titles):
            axes.set_title(textwrap.fill(title, LABEL_WIDTH), fontsize=8)
