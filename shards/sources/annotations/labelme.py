"""LabelMe: one JSON file for each image, with coordinates in the upright image."""

import base64
import math
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field, model_validator

from shards.files import read_json
from shards.images import decode_image
from shards.sources.annotations.base import (
    BACKGROUND_NAMES,
    Annotation,
    Coordinate,
    Size,
    is_defect_class,
    parse_model,
)

# The sizes in pixels that LabelMe's own conversion to masks uses.
LINE_WIDTH = 10
POINT_RADIUS = 5
MIN_POINT_COUNTS = {"point": 1, "points": 1, "polygon": 3, "rotation": 3, "oriented_rectangle": 3}


class Shape(BaseModel):
    label: str = "defect"
    points: list[tuple[Coordinate, Coordinate]]
    shape_type: (
        Literal[
            "polygon", "rectangle", "rotation", "oriented_rectangle", "circle", "line", "linestrip", "point", "points",
            "mask",
        ]
        | None
    ) = None  # fmt: skip
    mask: str | None = None  # a base64 PNG whose top left corner is at points[0]

    @model_validator(mode="after")
    def check_points(self) -> Self:
        shape_type = self.shape_type or "polygon"
        min_count = MIN_POINT_COUNTS.get(shape_type, 2)
        if len(self.points) < min_count:
            raise ValueError(f"a {shape_type} needs {min_count} points, got {len(self.points)}")
        return self


class LabelMeFile(BaseModel):
    shapes: list[Shape]
    height: int | None = Field(None, alias="imageHeight")
    width: int | None = Field(None, alias="imageWidth")


def read_labelme(path: Path) -> Annotation:
    content = parse_model(LabelMeFile, read_json(path), path, "LabelMe")
    shapes = [shape for shape in content.shapes if shape.label != "__ignore__"]
    class_names = [shape.label for shape in shapes if is_defect_class(shape.label)]
    size = (content.height, content.width) if content.height and content.width else None
    return Annotation(class_names, partial(_draw_shapes, shapes), size)


def _draw_shapes(shapes: list[Shape], size: Size) -> np.ndarray:
    mask = Image.new("L", size[::-1])
    draw = ImageDraw.Draw(mask)
    for shape in shapes:
        if is_defect_class(shape.label):
            _draw_shape(draw, shape, 255)
        elif shape.label.lower() in BACKGROUND_NAMES:  # a hole in the earlier shapes
            _draw_shape(draw, shape, 0)
    return np.asarray(mask) > 0


def _draw_shape(draw: ImageDraw.ImageDraw, shape: Shape, value: int) -> None:
    points = shape.points
    match shape.shape_type:
        case "rectangle":
            xs, ys = zip(*points)
            draw.rectangle((min(xs), min(ys), max(xs), max(ys)), value)
        case "circle":
            draw.circle(points[0], math.dist(points[0], points[1]), value)
        case "line" | "linestrip":
            draw.line(points, value, LINE_WIDTH)
        case "point" | "points":
            for point in points:
                draw.circle(point, POINT_RADIUS, value)
        case "mask":
            pixels = decode_image(base64.b64decode(shape.mask or ""))
            left, top = points[0]
            draw.bitmap((int(left), int(top)), Image.fromarray(np.atleast_3d(pixels).any(axis=2)), value)
        case _:
            draw.polygon(points, value, outline=value)
