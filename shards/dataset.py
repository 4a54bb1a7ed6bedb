"""A finished pack: its index, and checksummed access to its images."""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shards.errors import UserError, format_suggestion
from shards.files import check_format, read_json
from shards.images import decode_image
from shards.samples import GOOD
from shards.value_range import ValueRange

FORMAT = 2
INDEX_FILE = "index.json"
POOLED = "pooled"
ALL = "all"  # one run for each category
MAX_REUSED_IMAGES = 256  # of a category
INDEX_HASH_LENGTH = 16
CONTENT_HASH_LENGTH = 20  # differs, so that a stored hash shows the format of its pack


@dataclass(slots=True)
class Record:
    """One packed image. `image` and `mask` are [offset, length, CRC-32] within `shard`."""

    name: str
    split: str
    label: str
    category: str
    domain: str
    group: str
    height: int
    width: int
    digest: str
    shard: str
    image: list[int]
    mask: list[int] | None
    cluster: str = ""  # shared by detected duplicates; empty for an image that has none

    @property
    def part(self) -> str:
        """The key that is equal for all shots of one physical part."""
        return self.group or self.cluster or self.digest

    @property
    def is_good(self) -> bool:
        return self.label == GOOD


def is_shard_dataset(path: Path) -> bool:
    return (path / INDEX_FILE).is_file()


def hash_index(index: dict[str, Any], excluded_key: str = "hash") -> str:
    """Return the hash of all of `index` except `excluded_key`, under which the index stores it."""
    return _hash_json({key: value for key, value in index.items() if key != excluded_key})[:INDEX_HASH_LENGTH]


def hash_content(records: Iterable[Record], value_range: ValueRange) -> str:
    """Return the hash of the images, masks, labels and splits. The names of files and categories are not part of it."""
    rows_by_category = defaultdict(list)
    for record in records:
        mask_checksum = record.mask[2:] if record.mask else []
        row = record.digest, record.split, record.label, record.domain, record.part, mask_checksum
        rows_by_category[record.category].append(row)
    categories = sorted(sorted(rows) for rows in rows_by_category.values())
    return _hash_json([value_range, categories])[:CONTENT_HASH_LENGTH]


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def select_categories(categories: set[str], requested: str | None, source: Path) -> set[str]:
    """Return the subset of `categories` that `requested` selects."""
    if requested in categories:
        return {requested}
    if requested is None or requested == POOLED:
        return categories
    names = ", ".join(sorted(categories)) or "none"
    suggestion = format_suggestion(requested, categories)
    raise UserError(f"{source}: no category '{requested}'.{suggestion} Categories: {names}.")


def require_one_category(categories: set[str], requested: str | None, source: Path) -> None:
    if requested is None and len(categories) > 1:
        names = ", ".join(sorted(categories))
        raise UserError(f"{source}: holds several categories ({names}). Choose with --category NAME, all or pooled.")


def _read_index(path: Path) -> dict[str, Any]:
    index = read_json(path)
    if not isinstance(index, dict) or "format" not in index:
        raise UserError(f"{path}: not the index of a pack.")
    check_format(path, index["format"], FORMAT)
    checksum_key = "hash" if index["format"] == 1 else "checksum"
    if index.get(checksum_key) != hash_index(index, checksum_key):
        raise UserError(f"{path}: damaged or edited. Pack the source again.")
    return index


class ShardDataset:
    """The records of the pack in `directory` that `category` selects."""

    def __init__(self, directory: Path, category: str | None = None) -> None:
        self.directory = directory
        index = _read_index(directory / INDEX_FILE)
        self.hash: str = index["hash"]
        self.layout: str = index["layout"]
        self.value_range = ValueRange(index.get("black_level", 0), index["white_level"])
        self.shards: dict[str, dict[str, Any]] = index["shards"]
        self.skipped: list[str] = index["skipped"]
        self.validates_on_training_images = False
        self.inherited_digests: set[str] = set()  # of images that a model's initial weights were trained on

        records = [Record(**fields) for fields in index["records"]]
        self.categories = select_categories({record.category for record in records}, category, directory)
        self.records = [record for record in records if record.category in self.categories]
        records_by_name = {record.name: record for record in self.records}
        self.leaks = [
            (records_by_name[name], records_by_name[duplicate_name])
            for name, duplicate_name in index["leaks"]
            if name in records_by_name
        ]
        self._check_shard_sizes()

    def get_split(self, name: str) -> list[Record]:
        return [record for record in self.records if record.split == name]

    def fill_validation_split(self) -> None:
        """Give each category without good validation images an even sample of its training images instead."""
        validated_categories = {record.category for record in self.get_split("val") if record.is_good}
        for category in sorted(self.categories - validated_categories):
            if records := [record for record in self.get_split("train") if record.category == category]:
                sample = records[:: math.ceil(len(records) / MAX_REUSED_IMAGES)]
                self.records += [replace(record, split="val") for record in sample]
                self.validates_on_training_images = True

    def read_pixels(self, record: Record) -> np.ndarray:
        return decode_image(self._read(record.shard, *record.image))

    def read_mask(self, record: Record) -> np.ndarray | None:
        """Return the defect pixels at the image's own size, or None if `record` has no mask."""
        return decode_image(self._read(record.shard, *record.mask)) > 0 if record.mask else None

    def verify(self) -> None:
        """Raise `UserError` unless every shard has its SHA-256."""
        for name, shard in self.shards.items():
            if hash_file(self.directory / name) != shard["sha256"]:
                raise self._create_damage_error(name, "wrong checksum")

    def _check_shard_sizes(self) -> None:
        for name, shard in self.shards.items():
            path = self.directory / name
            if not path.is_file() or path.stat().st_size != shard["bytes"]:
                raise self._create_damage_error(name, f"missing, or not {shard['bytes']:,} bytes long")

    def _read(self, shard: str, offset: int, length: int, checksum: int) -> bytes:
        with (self.directory / shard).open("rb") as file:
            file.seek(offset)
            content = file.read(length)
        if zlib.crc32(content) != checksum:
            raise self._create_damage_error(shard, f"wrong checksum at byte {offset}")
        return content

    def _create_damage_error(self, shard: str, cause: str) -> UserError:
        return UserError(
            f"{self.directory / shard}: damaged shard ({cause}). Delete {self.directory} and pack it again."
        )
