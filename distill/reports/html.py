"""Self-contained HTML pages, with embedded charts and images."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distill.reports.pages import load_template
from distill.reports.previews import encode_data_url

BLUE, RED, GRAY = "#2667b5", "#c9372c", "#6b7280"
STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def render_template(template: str, **values: Any) -> str:
    return load_template(template).render(values)


class Charts(dict[str, str]):
    """SVG data URLs by chart title."""

    @contextmanager
    def draw(self, title: str, x_label: str, y_label: str) -> Iterator[Axes]:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
            figure = Figure(figsize=(4.6, 3.2), layout="constrained")
            axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
            yield axes
            if axes.get_legend_handles_labels()[0]:
                figure.legend(fontsize=9, loc="outside upper right", ncols=3)  # inside, markers look like data
            figure.savefig(encoded := io.BytesIO(), format="svg", metadata={"Date": None})
        self[title] = encode_data_url("svg+xml", encoded.getvalue())
