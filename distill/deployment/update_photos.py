"""The labeled photos that `distill update` learns from."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from distill.inference.detector import Detector
from distill.inference.metadata import ModelMetadata
from shards.duplicates import group_duplicates
from shards.errors import UserError
from shards.images import decode_image, to_rgb
from shards.loader import hash_part
from shards.samples import GOOD, Listing
from shards.sources.directory import read_directory
from shards.sources.inventory import describe_unused_files
from shards.sources.registry import list_source
from shards.validation import ValidatedSample, validate_samples

MAX_PHOTO_COUNT = 1000


@dataclass(frozen=True)
class Photo:
    path: Path
    digest: str
    is_good: bool
    group_id: int  # equal for the shots of one part
    category: str | None
    mask_png: bytes | None

    def read_canvas(self, metadata: ModelMetadata) -> np.ndarray:
        return to_rgb(decode_image(self.path), metadata.value_range, metadata.geometry.canvas)

    def read_canvas_mask(self, metadata: ModelMetadata) -> np.ndarray | None:
        if self.mask_png is None:
            return None
        mask = np.atleast_3d(decode_image(self.mask_png))[..., 0].astype(np.float32)
        return cv2.resize(mask, metadata.geometry.canvas[::-1], interpolation=cv2.INTER_AREA) > 0


def read_photos(source: Path, detector: Detector, category: str | None) -> tuple[list[Photo], list[str]]:
    """Return the distinct photos of a directory or a manifest, and a line for each file that is left out."""
    listing = _list_photos(source)
    if not 0 < len(listing.samples) <= MAX_PHOTO_COUNT:
        raise UserError(f"{source}: has {len(listing.samples)} photos, but an update takes 1 to {MAX_PHOTO_COUNT}.")
    validated, errors = validate_samples(listing)
    if errors:
        raise UserError(errors[0] + (f" {len(errors) - 1} more photos are unusable." if errors[1:] else ""))

    lines = [f"Left out {entry}" for entry in listing.ignored] if source.is_dir() else []
    by_digest: dict[str, ValidatedSample] = {}
    for item in validated:
        original = by_digest.setdefault(item.image.digest, item).sample
        if (original.label == GOOD) != (item.sample.label == GOOD):
            raise UserError(f"{item.sample.image}: is a copy of {original.image}, but only one is labeled good.")
        if original is not item.sample:
            lines.append(f"Left out {item.sample.image}: a copy of {original.image}.")

    items = list(by_digest.values())
    part_keys: dict[object, str] = {}
    photos = [
        Photo(
            path=item.sample.image,
            digest=item.image.digest,
            is_good=item.sample.label == GOOD,
            group_id=hash_part(part_keys.setdefault(item.sample.group or cluster, item.image.digest)),
            category=detector.choose_category(str(item.sample.image), category),
            mask_png=item.mask_png,
        )
        for item, cluster in zip(items, group_duplicates([item.image for item in items]), strict=True)
    ]
    return photos, lines


def _list_photos(source: Path) -> Listing:
    if not source.is_dir():
        return list_source(source)
    listing = read_directory(source, requires_good=False)
    if listing is None:
        raise UserError(f"{source}: has neither good/ (false alarms) nor bad/ (missed defects).")
    listing.ignored += describe_unused_files(source, listing)
    return listing
