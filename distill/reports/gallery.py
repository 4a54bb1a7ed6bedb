"""What the pages of `train`, `eval` and `predict` share: the items of templates/gallery.js, and the title."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from distill.inference.metadata import ModelMetadata
from shards.dataset import POOLED

MAX_PREVIEW_COUNT = 10_000
MAX_TITLE_CATEGORY_COUNT = 4
# `read_manifest` reads UTF-8, takes a backslash for a separator, converts line ends, and strips each cell.
_UNSUPPORTED_PATH = re.compile(r"[\\\r\ud800-\udfff]|\s$")


class GalleryItem(TypedDict, total=False):
    name: str
    outcome: str
    verdict: str
    score: float | None
    threshold: float | None
    warnings: str
    warning_types: list[str]
    # Of a labeled image:
    label: str
    split: str
    category: str
    suspicion: str  # why its label is suspected, and whether it was excluded from the threshold
    outline: str
    # Of a row of a prediction log:
    time: str
    # Of an image that has a preview:
    aspect_ratio: float
    thumbnail: str
    heat_map: str
    # One of these two:
    file: str  # the absolute path for the manifest
    unmarkable_reason: str


def describe_file(path: Path) -> GalleryItem:
    """Return the fields that let the image at `path` be marked. The path is absolute, so the manifest can be moved."""
    # A manifest's paths are normalized as text, which misreads ".." after a symbolic link.
    absolute_path = str(path.resolve() if ".." in path.parts else path.absolute())
    if _UNSUPPORTED_PATH.search(absolute_path):
        return {"unmarkable_reason": "a manifest cannot hold its path; rename the file"}
    return {"file": absolute_path}


def get_product_name(metadata: ModelMetadata, categories: Iterable[str] = (), default: str = "Parts") -> str:
    """Return the names of `categories`, or else that of the training data. An export does not store that name."""
    data_config = metadata.config["data"]
    if metadata.is_demo:
        return "Generated parts"
    names = sorted(filter(None, categories))
    if len(names) > MAX_TITLE_CATEGORY_COUNT:
        return f"{len(names)} products"
    if names:
        return ", ".join(names)
    if data_config.get("category") not in (None, POOLED):
        return data_config["category"]
    return Path(data_config["source"] or "").name.removesuffix(".csv") or default
