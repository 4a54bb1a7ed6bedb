"""The template environment. `predict` imports it, so it loads neither torch nor matplotlib."""

from pathlib import Path
from typing import Any

import jinja2

from shards.files import atomic_write


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distill.reports"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["number"] = format_number
    return environment.get_template(name)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` in chunks, so that a generator in `values` is never in memory as a whole."""
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(load_template(template).generate(values))
