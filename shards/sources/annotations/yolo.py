"""YOLO: one text file for each image, with a box or polygon on each line, in fractions of the upright image."""

import math
import re
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel
from ruamel.yaml import YAML, YAMLError

from shards.errors import UserError
from shards.files import read_text
from shards.sources.annotations.base import Annotation, Size, is_defect_class, parse_model

CLASS_FILE_NAMES = ("classes.txt", "obj.names", "data.yaml", "data.yml", "dataset.yaml")
CLASS_FILE_SEARCH_DEPTH = 3  # labels/train/a.txt belongs to data.yaml
MAX_CLASS_FILE_BYTES = 2**16
COORDINATE_TOLERANCE = 0.05  # tools let a shape extend slightly past the image
_LINE_START = re.compile(r"\d+(\.0*)?(\s+[-+]?[.\d][-+.,\deE]*){4}")


class DatasetFile(BaseModel):
    names: list[str] | dict[int, str] = []


def is_yolo_text(text: str) -> bool:
    """Return whether `text` is empty, or starts with a class index and four numbers."""
    return not text.strip() or _LINE_START.match(text.lstrip()) is not None


def read_yolo(path: Path) -> Annotation:
    class_file = find_class_file(path)
    names_by_index = _read_class_names(class_file, class_file.stat().st_mtime_ns) if class_file else {}
    class_names, regions = [], []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        class_index, points = _parse_line(line, f"{path}, line {line_number}")
        class_name = names_by_index.get(class_index, f"class_{class_index}")
        if is_defect_class(class_name):
            class_names.append(class_name)
            regions.append(points)
    return Annotation(class_names, partial(_draw_regions, regions))


def find_class_file(label_file: Path) -> Path | None:
    directories = label_file.parents[:CLASS_FILE_SEARCH_DEPTH]
    candidates = (directory / name for directory in directories for name in CLASS_FILE_NAMES)
    return next((path for path in candidates if path.is_file()), None)


@lru_cache(maxsize=16)
def _read_class_names(path: Path, modification_time: int) -> dict[int, str]:
    if path.stat().st_size > MAX_CLASS_FILE_BYTES:
        raise UserError(f"{path}: a YOLO class file may have at most {MAX_CLASS_FILE_BYTES // 2**10} KiB.")
    text = read_text(path)
    if path.suffix not in (".yaml", ".yml"):
        return dict(enumerate(line.strip() for line in text.strip().splitlines()))
    try:
        content = YAML(typ="base").load(text)
    except YAMLError, RecursionError:
        raise UserError(f"{path}: not valid YAML, so the YOLO class names cannot be read.") from None
    names = parse_model(DatasetFile, content, path, "YOLO dataset").names
    return dict(enumerate(names)) if isinstance(names, list) else names


def _parse_line(line: str, location: str) -> tuple[int, np.ndarray]:
    """Return the class index and the (N, 2) points. A box has two points, its opposite corners."""
    try:
        class_value, *values = map(float, line.split())
    except ValueError:
        raise UserError(f"{location}: a YOLO line has only numbers, with a decimal point, between spaces.") from None
    if not class_value.is_integer() or len(values) < 4:
        raise UserError(f"{location}: expected a class index, then a box of 4 numbers or the points of a polygon.")
    if len(values) % 2:
        values.pop()  # the confidence of a prediction
    if not all(-COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE for value in values):
        raise UserError(f"{location}: YOLO coordinates are fractions of the image size, from 0 to 1.")
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        center, extent = points
        points = np.array([center - extent / 2, center + extent / 2])
    return int(class_value), points


def _draw_regions(regions: list[np.ndarray], size: Size) -> np.ndarray:
    height, width = size
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    for points in regions:
        pixel_points = [(x * width, y * height) for x, y in points]
        if len(points) == 2:
            left, top, right, bottom = (math.floor(value + 0.5) for point in pixel_points for value in point)
            draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), 255)
        else:
            draw.polygon([(round(x), round(y)) for x, y in pixel_points], 255, outline=255)
    return np.asarray(mask) > 0
