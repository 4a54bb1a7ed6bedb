"""COCO: one JSON file for many images, with polygons, run-length encodings (RLE) or boxes."""

import operator
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from pydantic import BaseModel, Field, NonNegativeInt

from shards.errors import UserError
from shards.files import read_json
from shards.samples import GOOD, Sample
from shards.sources.annotations.base import Annotation, Coordinate, Size, is_defect_class, parse_model


class Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[NonNegativeInt]


class Attributes(BaseModel):
    rotation: Coordinate = 0  # of a box, in degrees; CVAT writes it


class Region(BaseModel):
    image_id: int | str
    category_id: int | str | None = None
    segmentation: list[list[Coordinate]] | list[Coordinate] | Rle | None = None
    bbox: list[Coordinate] | None = None
    attributes: Attributes | Any = Field(None, union_mode="left_to_right")


class ImageEntry(BaseModel):
    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None


class Category(BaseModel):
    id: int | str
    name: str


class CocoFile(BaseModel):
    images: list[ImageEntry]
    annotations: list[Region]
    categories: list[Category] = []


@dataclass
class CocoImage:
    path: PurePosixPath
    size: Size | None
    class_names: list[str] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)


def read_coco(path: Path, image: Path) -> Annotation:
    candidates = _get_index(path).get(image.name.lower(), [])
    matches = _select_best((_score_match(path, entry, image), entry) for entry in candidates)
    if len(matches) != 1:
        raise UserError(f"{path}: has {len(matches)} entries in 'images' that match {image}, expected 1.")
    entry = matches[0]
    return Annotation(entry.class_names, partial(_draw_regions, entry.regions), entry.size, is_upright=False)


def match_coco_samples(path: Path, samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """Return the samples that the file `path` lists, and its file names that match no sample."""
    samples_by_name = defaultdict(list)
    for sample in samples:
        samples_by_name[sample.image.name.lower()].append(sample)

    matched_samples, unmatched_names = {}, []
    for name, entries in _get_index(path).items():
        for entry in entries:
            matches = _select_best(
                ((*_score_match(path, entry, sample.image), sample.label != GOOD), sample)
                for sample in samples_by_name[name]
            )
            if len(matches) == 1:
                matched_samples[matches[0].name] = matches[0]
            elif not matches:
                unmatched_names.append(entry.path.name)
            elif entry.regions and not all(sample.masks for sample in matches):
                raise UserError(
                    f"{path}: the file_name '{entry.path}' matches both {matches[0].name} and {matches[1].name}. "
                    "Add the directory to it."
                )
    return list(matched_samples.values()), unmatched_names


def _score_match(path: Path, entry: CocoImage, image: Path) -> tuple[bool, int, bool]:
    """Rank an `image` with the entry's file name. Tools write that name relative to various directories."""
    image_path, coco_path = Path(os.path.abspath(image)), Path(os.path.abspath(path))  # noqa: PTH100
    is_exact = Path(os.path.normpath(coco_path.parent / entry.path)) == image_path
    part_matches = map(operator.eq, reversed(entry.path.parts), reversed(image_path.parts))
    common_suffix_length = sum(takewhile(bool, part_matches))
    is_named_after_directory = image_path.parent.name.lower() in path.stem.lower()  # instances_val.json and val/
    return is_exact, common_suffix_length, is_named_after_directory


def _select_best[Item](scored_items: Iterable[tuple[tuple[int, ...], Item]]) -> list[Item]:
    items_by_score = defaultdict(list)
    for score, item in scored_items:
        items_by_score[score].append(item)
    return items_by_score[max(items_by_score)] if items_by_score else []


def _get_index(path: Path) -> dict[str, list[CocoImage]]:
    status = path.stat()
    return _read_index(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=8)
def _read_index(path: Path, file_state: tuple[int, ...]) -> dict[str, list[CocoImage]]:
    """Return the entries of `path` by lowercase file name. `file_state` invalidates the cache."""
    content = parse_model(CocoFile, read_json(path), path, "COCO")
    entries_by_id: dict[str, CocoImage] = {}
    entries_by_name = defaultdict(list)
    for image in content.images:
        if str(image.id) in entries_by_id:
            raise UserError(f"{path}: two entries in 'images' have the id {image.id}.")
        size = (image.height, image.width) if image.height and image.width else None
        entry = CocoImage(PurePosixPath(image.file_name.replace("\\", "/")), size)
        entries_by_id[str(image.id)] = entry
        entries_by_name[entry.path.name.lower()].append(entry)

    names_by_id = {str(category.id): category.name for category in content.categories}
    for region in content.annotations:
        if str(region.image_id) not in entries_by_id:
            raise UserError(f"{path}: an annotation has the image_id {region.image_id}, which is not in 'images'.")
        entry = entries_by_id[str(region.image_id)]
        class_name = names_by_id.get(str(region.category_id), "defect")
        if is_defect_class(class_name):
            entry.class_names.append(class_name)
            entry.regions.append(region)
    return dict(entries_by_name)


def _draw_regions(regions: list[Region], size: Size) -> np.ndarray:
    union = np.zeros(size, bool)
    for region in regions:
        if isinstance(region.segmentation, Rle):
            union |= _decode_rle(region.segmentation, size)
        else:
            for polygon in _get_polygons(region):
                union |= _draw_polygon(polygon, size)
    return union


def _get_polygons(region: Region) -> list[np.ndarray]:
    """Return the (N, 2) points of the region's polygons, or of its box if it has none."""
    polygons: Any = region.segmentation or []
    if polygons and not isinstance(polygons[0], list):
        polygons = [polygons]
    if any(polygons):
        if any(len(polygon) % 2 for polygon in polygons):
            raise ValueError("a polygon has an odd number of coordinates")
        return [np.reshape(polygon, (-1, 2)) for polygon in polygons if polygon]
    if not region.bbox or len(region.bbox) != 4:
        raise ValueError("an annotation has neither a segmentation nor a bbox of 4 numbers")
    left, top, width, height = region.bbox
    rotation = region.attributes.rotation if isinstance(region.attributes, Attributes) else 0
    return [cv2.boxPoints(((left + width / 2, top + height / 2), (width, height), rotation))]


def _draw_polygon(points: np.ndarray, size: Size) -> np.ndarray:
    if np.abs(points).max() > 2 * max(size):  # pycocotools allocates memory in proportion to the perimeter
        raise ValueError(f"a polygon lies far outside the {size[1]}x{size[0]} image")
    mask = np.zeros(size, np.uint8)
    if len(points) >= 3:
        mask = np.ascontiguousarray(coco_mask.decode(coco_mask.frPyObjects([points.ravel().tolist()], *size)[0]))
    if not mask.any():  # thinner than a pixel
        cv2.polylines(mask, [points.astype(np.int32)], isClosed=True, color=1)
    return mask > 0


def _decode_rle(rle: Rle, size: Size) -> np.ndarray:
    if rle.size != size:
        raise ValueError(f"an RLE is {rle.size[1]}x{rle.size[0]}, but its image is {size[1]}x{size[0]}")
    if isinstance(rle.counts, list):
        if sum(rle.counts) == size[0] * size[1]:
            return coco_mask.decode(coco_mask.frPyObjects(rle.model_dump(), *size)) > 0
    else:
        mask = coco_mask.decode(rle.model_dump())
        # pycocotools leaves the pixels after a truncated RLE uninitialized.
        if rle.counts.encode().startswith(coco_mask.encode(mask)["counts"]):
            return mask > 0
    raise ValueError("the counts of an RLE do not add up to the image's pixel count")
