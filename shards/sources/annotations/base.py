"""The format-independent form of an image's annotation."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from shards.errors import UserError
from shards.sources.common import GOOD_NAMES

MAX_BYTES = 512 * 2**20
MAX_COORDINATE = 1_000_000
BACKGROUND_NAMES = ("background", "_background_", "__background__")

type Size = tuple[int, int]  # height, width
type Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]


@dataclass(frozen=True)
class Annotation:
    class_names: list[str]  # of each defect region
    draw: Callable[[Size], np.ndarray]  # returns the boolean mask
    size: Size | None = None  # of the annotated image, if the file states it
    is_upright: bool = True  # False: the format does not state whether the tool applied the EXIF orientation


def is_defect_class(name: str) -> bool:
    return name.lower() not in GOOD_NAMES + BACKGROUND_NAMES


def parse_model[Model: BaseModel](model: type[Model], content: Any, path: Path, format_name: str) -> Model:
    """Validate `content`, which was read from `path`. Raise `UserError` with the first invalid field."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"])) or "top level"
        raise UserError(f"{path}: not a valid {format_name} file ({location}: {first_error['msg']}).") from None
