"""The preprocessing parameters and thresholds that are stored with a model's weights, in a run and in an export."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from distill.inference.input_checks import Faults, InputReference, find_faults
from distill.inference.input_statistics import measure_input
from distill.inference.threshold import Calibration
from shards.dataset import Record, ShardDataset
from shards.errors import UserError
from shards.files import check_format
from shards.geometry import Geometry
from shards.images import ValueRange
from shards.parallel import prefetch
from shards.samples import DEMO

if TYPE_CHECKING:
    from distill.config import Config  # imports torch

FORMAT = 3
METADATA_KEY = "distill-ad"
CHECKSUM_KEY = "distill-ad-checksum"
# `data` and `wandb` identify the user, and any option in `model` may be a path.
SHAREABLE_CONFIG_KEYS = ("format", "arch", "preset", "seed", "image", "augment", "train", "optim", "score")

ASPECT_RATIO_TOLERANCE = 1.05
MAX_UNTILED_STRETCH = 2  # format 1 tiled the training images if they would be stretched more than this
MAX_REFERENCE_IMAGE_COUNT = 512  # of each category

type AspectRatioRange = tuple[float, float]  # the minimum and maximum of width / height


class ModelMetadata(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    model_id: str = ""  # a checksum of the weights, which `SavedModel` sets; empty in files of formats 1 and 2
    geometry: Geometry
    white_level: int
    black_level: int = 0
    aspect_ratio_range: AspectRatioRange | None = None  # of the training images; None in format 1
    aspect_ratio_range_by_category: dict[str, AspectRatioRange] = {}  # of a pooled model
    # By category, or under "" if the model is not pooled. An image must fit one. Empty in formats 1 and 2.
    input_references: dict[str, list[InputReference]] = {}
    calibration: Calibration
    config: dict[str, Any]

    @classmethod
    def from_dataset(cls, dataset: ShardDataset, geometry: Geometry, calibration: Calibration, config: Config) -> Self:
        """Return the metadata of a model that was trained on `dataset`."""
        records = dataset.get_split("train")
        pooled_categories = {record.category for record in records} & calibration.by_category.keys()
        return cls(
            geometry=geometry,
            white_level=dataset.value_range.white_level,
            black_level=dataset.value_range.black_level,
            aspect_ratio_range=_get_aspect_ratio_range(records),
            aspect_ratio_range_by_category={
                category: _get_aspect_ratio_range([record for record in records if record.category == category])
                for category in sorted(pooled_categories)
            },
            input_references=_fit_input_references(dataset, geometry, calibration),
            calibration=calibration,
            config=config.model_dump(mode="json"),
        )

    @classmethod
    def read(cls, header: dict[str, str] | None, path: Path) -> Self:
        """Parse the key-value `header` of the model file at `path`."""
        try:
            content = json.loads((header or {})[METADATA_KEY])
            check_format(path, content["format"], FORMAT)
            return cls.model_validate(content)
        except KeyError, TypeError, ValueError:
            raise UserError(f"{path}: not a distill-ad model.") from None

    def to_json(self) -> str:
        """Serialize in the current format, whichever format the metadata was read from."""
        return self.model_copy(update={"format": FORMAT}).model_dump_json()

    def redact(self) -> Self:
        """Return a copy for an export, with no path, image name or W&B setting."""
        config = {key: value for key, value in self.config.items() if key in SHAREABLE_CONFIG_KEYS}
        config["data"] = {"source": DEMO if self.is_demo else None}
        return self.model_copy(update={"config": config, "calibration": self.calibration.without_paths()})

    @property
    def value_range(self) -> ValueRange:
        return ValueRange(self.black_level, self.white_level)

    @property
    def is_demo(self) -> bool:
        return self.config["data"]["source"] == DEMO

    def get_training_references(self, category: str | None = None) -> list[InputReference]:
        return self.input_references.get(_get_reference_key(self.calibration, category), [])

    def get_input_references(self, category: str | None = None) -> list[InputReference]:
        references = self.get_training_references(category)
        calibration_reference = self.calibration.select_category(category).input_reference
        return [*references, calibration_reference] if calibration_reference else references

    def with_input_reference(self, reference: InputReference, category: str | None = None) -> Self:
        """Return a copy whose input checks also accept the images that fit `reference`."""
        key = _get_reference_key(self.calibration, category)
        references = self.input_references | {key: [*self.get_training_references(category), reference]}
        return self.model_copy(update={"input_references": references})

    def find_input_faults(self, canvas: np.ndarray, category: str | None = None) -> Faults:
        references = self.get_input_references(category)
        return find_faults(references, measure_input(canvas, self.geometry)) if references else {}

    def get_aspect_ratio_warning(self, size: tuple[int, int], category: str | None = None) -> str | None:
        """Return a warning if an image of `size` (height, width) is shaped unlike the training images."""
        height, width = size
        aspect_ratio = width / height
        prefix = f"{width}x{height} pixels is an aspect ratio of {aspect_ratio:.3g}"
        if training_range := self.aspect_ratio_range_by_category.get(category or "", self.aspect_ratio_range):
            minimum, maximum = training_range
            if minimum / ASPECT_RATIO_TOLERANCE <= aspect_ratio <= maximum * ASPECT_RATIO_TOLERANCE:
                return None
            expected = f"{minimum:.3g}" if minimum == maximum else f"{minimum:.3g} to {maximum:.3g}"
            return f"{prefix}, but the training images have {expected}. The verdict is unreliable."
        # Without a stored range, only an automatic tile grid bounds the shape of the training images.
        if self.config["image"]["tiles"] or self.geometry.crop < 1:
            return None
        canvas_ratio = self.geometry.canvas[1] / self.geometry.canvas[0]
        if 1 / MAX_UNTILED_STRETCH <= aspect_ratio / canvas_ratio <= MAX_UNTILED_STRETCH:
            return None
        return f"{prefix}, but the model's input has {canvas_ratio:.3g}. The verdict is unreliable."


def _get_reference_key(calibration: Calibration, category: str | None) -> str:
    return category if category and calibration.by_category else ""


def _fit_input_references(
    dataset: ShardDataset, geometry: Geometry, calibration: Calibration
) -> dict[str, list[InputReference]]:
    """Fit a reference for each threshold, to a sample of the training images that passed the audit."""
    from shards.loader import ResizedImageDataset  # prediction from an export does not need this slow import

    images = ResizedImageDataset(dataset, "train", geometry, memory=0)
    excluded_images = (image for _, each in calibration.list_calibrations() for image in each.excluded)
    excluded_names = {image.name for image in excluded_images if image.reason != "suspect"}
    indices_by_key: dict[str, list[int]] = {}
    for index, record in enumerate(images.records):
        if record.name not in excluded_names:
            indices_by_key.setdefault(_get_reference_key(calibration, record.category), []).append(index)
    references = {}
    for key, indices in indices_by_key.items():
        # A digest is independent of the order of the images, which may be periodic.
        sample = sorted(indices, key=lambda index: images.records[index].digest)[:MAX_REFERENCE_IMAGE_COUNT]
        statistics = prefetch(lambda index: measure_input(images.read_images([index])[0], geometry), sample)
        references[key] = [InputReference.fit(list(statistics), [images.records[index].part for index in sample])]
    return references


def _get_aspect_ratio_range(records: Sequence[Record]) -> AspectRatioRange:
    aspect_ratios = [record.width / record.height for record in records]
    return min(aspect_ratios), max(aspect_ratios)
