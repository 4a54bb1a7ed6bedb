"""The images of a run's report. Their heat maps are those that evaluation kept, so no image is scored twice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.evaluation.calibration import escape_name
from distill.evaluation.evaluator import compute_coarse_maps
from distill.evaluation.results import EvaluationResult
from distill.inference.preview_size import fit_size
from distill.reports.gallery import MAX_PREVIEW_COUNT, GalleryItem, describe_file
from distill.reports.previews import (
    LARGE_PIXELS,
    SMALL_PIXELS,
    encode_heat_layer,
    encode_thumbnail,
    shrink_map,
    trace_outline,
)
from shards.dataset import Record, is_shard_dataset
from shards.errors import UserError
from shards.external import is_external_source
from shards.images import to_rgb
from shards.loader import ResizedImageDataset
from shards.parallel import prefetch
from shards.sources.registry import list_source

# The first errors are decoded again, for detail. The other thumbnails come from the cached model inputs.
DETAIL_COUNT, DETAIL_PIXELS = 32, 640 * 640
LARGE_COUNT = 500
SUSPICIONS = {
    "suspect": "Suspected: unusually high for a good image",
    "blank": "Did not set the threshold: a blank frame",
    "outlier": "Did not set the threshold: far above the other good images",
}


@dataclass(frozen=True)
class ScoredImage:
    record: Record
    score: float
    threshold: float
    anomaly_map: np.ndarray
    input_faults: Mapping[Any, str] = field(default_factory=dict)  # warnings by code; each rejects the image
    suspicion: str = ""

    @property
    def verdict(self) -> str:
        return "defect" if self.score > self.threshold or self.input_faults else "good"

    @property
    def is_error(self) -> bool:
        return (self.verdict == "good") != self.record.is_good

    @property
    def outcome(self) -> str:
        if self.record.split == "train":  # only suspected training images are shown
            return "suspected"
        if self.record.is_good:
            return "false alarm" if self.is_error else "passed"
        return "missed" if self.is_error else "caught"


def list_scored_images(result: EvaluationResult) -> list[ScoredImage]:
    """Return the validation and test images: the reported split first, then errors, then by distance to threshold."""
    images = [
        ScoredImage(
            record,
            score,
            result.calibration.get_threshold(record.category),
            results.maps[record.name],
            results.input_faults.get(record.name, {}),
        )
        for results in (result.test, result.val)
        for record, score in results.scored
    ]

    def get_priority(image: ScoredImage) -> tuple[bool, bool, float]:
        return image.record.split != result.reported_split, not image.is_error, abs(image.score - image.threshold)

    return sorted(images, key=get_priority)


def read_original(result: EvaluationResult, record: Record, max_pixels: int) -> np.ndarray:
    pixels = result.dataset.read_pixels(record)
    return to_rgb(pixels, result.model.metadata.value_range, fit_size(pixels.shape, max_pixels), clip=True)


class RunGallery:
    def __init__(self, result: EvaluationResult, is_training_data: bool) -> None:
        self.result, self.metadata, self.is_training_data = result, result.model.metadata, is_training_data
        self.resized_splits = {
            split: ResizedImageDataset(result.dataset, split, self.metadata.geometry, self.metadata.value_range, 0)
            for split in ("val", "test")
        }
        self.index_by_name = {
            record.name: index for images in self.resized_splits.values() for index, record in enumerate(images.records)
        }
        self.images = list_scored_images(result)
        self.files = self._list_files()

    def iterate_items(self) -> Iterator[GalleryItem]:
        suspected_images = self._list_suspected_images()
        suspected_names = {image.record.name for image in suspected_images}
        other_images = [image for image in self.images if image.record.name not in suspected_names]
        return prefetch(lambda pair: self._create_item(*pair), enumerate(suspected_images + other_images))

    def _list_files(self) -> dict[str, Path]:
        """Return the source's image files by record name. Shards and generated parts have none."""
        if self.result.source_files is not None:
            return self.result.source_files
        source, layout = self.metadata.config["data"]["source"], self.metadata.config["data"].get("layout")
        if not self.is_training_data or self.metadata.is_demo:
            return {}
        if is_shard_dataset(Path(source)) or is_external_source(source):
            return {}
        try:
            return {sample.name: sample.image for sample in list_source(Path(source), layout).samples}
        except UserError, OSError:  # it was moved during training; the page says that its images have no file
            return {}

    def _list_suspected_images(self) -> list[ScoredImage]:
        result = self.result
        excluded = {image.name: image for _, each in result.calibration.list_calibrations() for image in each.excluded}
        # In other data, the same name can belong to another image.
        known_digests = {*result.model.trained_on, *(result.calibration.validation_digests or ())}
        exclusions = {
            record.name: exclusion
            for record in result.dataset.records
            if (exclusion := excluded.get(escape_name(record.name)))
            and (self.is_training_data or record.digest in known_digests)
        }
        images = {image.record.name: image for image in self.images if image.record.name in exclusions}
        records = [r for r in result.dataset.get_split("train") if r.name in exclusions and r.name not in images]
        for record, anomaly_map in zip(records, self._iterate_training_maps(records)):
            score, threshold = exclusions[record.name].score, result.calibration.get_threshold(record.category)
            images[record.name] = ScoredImage(record, score, threshold, anomaly_map)
        return [replace(image, suspicion=SUSPICIONS[exclusions[name].reason]) for name, image in images.items()]

    def _iterate_training_maps(self, records: list[Record]) -> Iterator[np.ndarray]:
        """Yield held-out maps. The model stores those of its own training images, so they are not scored again."""
        scorer, metadata = self.result.model.scorer, self.metadata
        images = ResizedImageDataset(self.result.dataset, "train", metadata.geometry, metadata.value_range, 0, records)
        for index in range(len(records)):
            with scorer.inference():
                coarse_maps = compute_coarse_maps(scorer, images, [index], images.read_images([index]))
                _, (anomaly_map,) = scorer.score_coarse_maps(coarse_maps)
            yield shrink_map(anomaly_map.cpu().numpy())

    def _create_item(self, rank: int, image: ScoredImage) -> GalleryItem:
        record, file = image.record, self.files.get(image.record.name)
        item = GalleryItem(
            name=record.name,
            outcome=image.outcome,
            verdict=image.verdict,
            score=image.score,
            threshold=image.threshold,
            label=record.label,
            split=record.split,
            category=record.category,
            suspicion=image.suspicion,
            warnings=" ".join(image.input_faults.values()),
            warning_types=list(image.input_faults),
        )
        item |= describe_file(file) if file else {"unmarkable_reason": "it exists only in shards"}
        if rank >= MAX_PREVIEW_COUNT:
            return item
        item["aspect_ratio"] = record.width / record.height
        item["thumbnail"] = self._encode_thumbnail(rank, image)
        item["heat_map"] = encode_heat_layer(image.anomaly_map, image.threshold, self.metadata.geometry.crop)
        if (mask := self.result.dataset.read_mask(record)) is not None:
            item["outline"] = trace_outline(mask)
        return item

    def _encode_thumbnail(self, rank: int, image: ScoredImage) -> str:
        record = image.record
        max_pixels = LARGE_PIXELS if rank < LARGE_COUNT else SMALL_PIXELS
        if rank < DETAIL_COUNT and (image.is_error or image.suspicion):
            return encode_thumbnail(read_original(self.result, record, DETAIL_PIXELS), DETAIL_PIXELS)
        if record.split not in self.resized_splits:
            return encode_thumbnail(read_original(self.result, record, max_pixels), max_pixels)
        (canvas,) = self.resized_splits[record.split].read_images([self.index_by_name[record.name]])
        return encode_thumbnail(canvas, max_pixels)
