"""Resized images of a split, and training batches in an order that depends only on the seed and the step."""

import hashlib
import math
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from shards.cache import get_or_create_entry
from shards.cache_limit import get_available_bytes, get_configured_limit
from shards.dataset import Record, ShardDataset
from shards.errors import UserError
from shards.external.dataset import ExternalShardDataset
from shards.files import atomic_write
from shards.geometry import Geometry
from shards.images import to_rgb
from shards.parallel import MAX_WORKERS, get_cpu_count, prefetch, track_progress
from shards.value_range import ValueRange

IN_MEMORY_BYTES = 512 * 2**20
REMOTE_WORKERS_PER_CPU = 4  # they mostly wait for the server
STREAMING_BATCH_WORKERS = 2  # the second batch keeps the CPUs busy while the first waits for its slowest image


def hash_part(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode(errors="backslashreplace")).digest()[:4]) >> 1


class _CopyTooLargeError(Exception):
    """The resized copy does not fit on the cache's disk."""


class ResizedImageDataset:
    """The images of one split, resized to `geometry.canvas`, with a constant in the pixels that it ignores.

    They are decoded once into a raw file in the cache, which is loaded if it has at most `memory` bytes.
    If that file would exceed the cache's limit, they are streamed: each read decodes its images from the shards.
    """

    def __init__(
        self,
        dataset: ShardDataset,
        split: str,
        geometry: Geometry,
        value_range: ValueRange | None = None,
        memory: int = IN_MEMORY_BYTES,
        records: list[Record] | None = None,
    ) -> None:
        """`records` replaces those of `split`."""
        self.dataset, self.geometry, self.split = dataset, geometry, split
        self.records = dataset.get_split(split) if records is None else records
        self.value_range = value_range or dataset.value_range
        self.shape = (len(self.records), *geometry.canvas, 3)
        self._byte_count = math.prod(self.shape)
        is_remote = isinstance(dataset, ExternalShardDataset) and dataset.is_remote
        self._worker_count = min(REMOTE_WORKERS_PER_CPU * get_cpu_count(), MAX_WORKERS) if is_remote else None
        self.path = self._get_or_create_copy()
        self._loaded_images = None
        if self.path and self._byte_count <= memory:
            self._loaded_images = np.fromfile(self.path, np.uint8).reshape(self.shape)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def tile_count(self) -> int:
        return len(self) * self.geometry.tile_count

    @property
    def is_streaming(self) -> bool:
        return self.path is None

    def get_group_ids(self, indices: Iterable[int]) -> np.ndarray:
        """Return an integer from 0 to 2**31 - 1 for each image, which identifies its part among all datasets.

        The only good part of a category cannot be held out, so each of its images gets an id of its own.
        """
        records = (self.records[index] for index in indices)
        keys = (record.digest if record.category in self._single_part_categories else record.part for record in records)
        return np.array([hash_part(self.dataset.hash + key) for key in keys], np.int64)

    @cached_property
    def _single_part_categories(self) -> set[str]:
        records = self.dataset.get_split("train") + self.dataset.get_split("val")
        parts = {(record.category, record.part) for record in records if record.is_good}
        return {category for category, count in Counter(category for category, _ in parts).items() if count == 1}

    def read_images(self, indices: Sequence[int]) -> np.ndarray:
        """Return uint8 (B, H, W, 3) canvases."""
        if self.is_streaming:
            return np.stack(list(self._iterate_canvases(indices)))
        return np.asarray(self._open_copy()[list(indices)])

    def read_tiles(self, indices: Iterable[int]) -> np.ndarray:
        """Return uint8 (B, h, w, 3) tiles. The tiles of one image have consecutive indices."""
        image_indices, tile_indices = np.divmod(list(indices), self.geometry.tile_count)
        tiles = np.empty((len(image_indices), *self.geometry.window, 3), np.uint8)
        unique_indices = np.unique(image_indices).tolist()
        for image_index, canvas in zip(unique_indices, self._iterate_canvases(unique_indices), strict=True):
            for row in np.flatnonzero(image_indices == image_index):
                tiles[row] = canvas[self.geometry.get_tile_slices(int(tile_indices[row]))]
        return tiles

    def _iterate_canvases(self, indices: Iterable[int]) -> Iterable[np.ndarray]:
        if self.is_streaming:
            return prefetch(self._decode_canvas, (self.records[index] for index in indices), self._worker_count)
        images = self._open_copy()
        return (images[index] for index in indices)

    def _decode_canvas(self, record: Record) -> np.ndarray:
        pixels = self.dataset.read_pixels(record)
        # A dataset's own range excludes its blank frames. Held-out ones are scored, so that the audit names them.
        clip = self.value_range == self.dataset.value_range and record.split != "train"
        try:
            return self.geometry.fill_ignored(to_rgb(pixels, self.value_range, self.geometry.canvas, clip))
        except UserError as error:
            raise UserError(f"{record.name}: {error}") from None

    def _open_copy(self) -> np.ndarray:
        if self._loaded_images is not None:
            return self._loaded_images
        # Mapped again for each batch, so that pages do not accumulate in the resident set.
        return np.asarray(np.memmap(str(self.path), np.uint8, "r", shape=self.shape))

    def _get_or_create_copy(self) -> Path | None:
        """Return the path of the resized copy, or None if it exceeds the cache's limit."""
        if self._byte_count > get_configured_limit():
            return None
        digests = [record.digest for record in self.records]
        identity = digests, self.geometry.canvas, self.geometry.ignore_mask, self.value_range
        try:
            path = get_or_create_entry("pixels", identity, self._write_copy, self.dataset.directory)
        except _CopyTooLargeError:
            return None
        if path.stat().st_size != self._byte_count:
            raise UserError(f"{path}: damaged cache file. Delete it.")
        return path

    def _write_copy(self, path: Path) -> None:
        if self._byte_count > get_available_bytes(path.parent):
            raise _CopyTooLargeError
        canvases = prefetch(self._decode_canvas, self.records, self._worker_count)
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            for canvas in track_progress(canvases, "Resizing", len(self)):
                file.write(canvas.tobytes())


@lru_cache(maxsize=4)
def _get_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def get_batch_indices(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """Return the global batch of the 0-based `step`, a slice of consecutive permutations of range(count)."""
    epochs, offsets = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), count)
    indices_by_epoch = [
        _get_permutation(count, seed, epoch)[offsets[epochs == epoch]] for epoch in np.unique(epochs).tolist()
    ]
    return np.concatenate(indices_by_epoch)


def iterate_training_batches(
    images: ResizedImageDataset,
    batch_size: int,
    seed: int,
    steps: range,
    rank_slice: slice = slice(None),
    workers: int | None = None,
) -> Generator[tuple[np.ndarray, np.ndarray]]:
    """Yield the tile indices and pixels of `rank_slice` of each global batch. `workers` batches load at a time."""

    def load_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
        indices = get_batch_indices(images.tile_count, batch_size, seed, step)[rank_slice]
        return indices, images.read_tiles(indices)

    return prefetch(load_batch, steps, workers or (STREAMING_BATCH_WORKERS if images.is_streaming else 1))
