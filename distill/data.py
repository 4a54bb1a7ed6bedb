"""A config's dataset, its tile grid, and its training split on the device."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill import distributed
from distill.config import Config
from distill.device import copy_to_device, get_batch_pixels
from distill.models import Model
from distill.models.base import Features
from distill.transforms import preprocess
from shards.cache import open_dataset
from shards.dataset import ShardDataset, is_shard_dataset, require_one_category
from shards.errors import UserError
from shards.external import is_external_source
from shards.geometry import Geometry, choose_tile_grid
from shards.loader import IN_MEMORY_BYTES, ResizedImageDataset
from shards.sources.registry import list_source
from shards.tiling import MIN_DEFECT_WIDTH, SMALL_SCALE, choose_tiles_for_defects, get_median_size

CPU_FEATURE_CACHE_BYTES = 2 * 2**30
GPU_CACHE_FRACTION = 1 / 8  # of the GPU's memory, for the pixels and again for the teacher's features


def open_data(config: Config, expected_hash: str | None = None) -> ShardDataset:
    """Open the config's dataset. `expected_hash` is the hash that a stored run or sweep has for it."""
    source, category = config.data.source, config.data.category
    path = Path(source)
    is_local = not (config.data.is_demo or is_external_source(source))
    listing = None
    if category is None and is_local and path.exists() and not is_shard_dataset(path):  # fail before packing
        listing = list_source(path, config.data.layout)
        require_one_category({sample.category for sample in listing.samples}, None, path)
    dataset = open_dataset(source, config.data.pack_options, expected_hash, listing)
    require_one_category(dataset.categories, category, path)
    return dataset


def choose_geometry(config: Config, dataset: ShardDataset, run_state: Mapping[str, Any] | None = None) -> Geometry:
    """Resolve `image.tiles`. A resumed run, whose run.json is `run_state`, keeps the grid that it started with."""
    if not dataset.get_split("train"):
        raise UserError(f"{config.data.source}: has test images only, and none to train on.")
    geometry = _choose_geometry_for_shape(config, dataset)
    if run_state:  # format 1 has no `tiles`, and chose the grid from the shape alone
        rows, columns = run_state.get("tiles", geometry.tiles)
        return replace(geometry, tiles=(rows, columns))
    if config.image.tiles or config.image.crop < 1:
        return geometry
    return replace(geometry, tiles=choose_tiles_for_defects(dataset, geometry))


def _choose_geometry_for_shape(config: Config, dataset: ShardDataset) -> Geometry:
    image = config.image
    aspect_ratio = float(np.median([record.width / record.height for record in dataset.get_split("train")]))
    default_tiles = choose_tile_grid((1, aspect_ratio), image.size, image.overlap) if image.crop == 1 else (1, 1)
    return Geometry(image.size, image.tiles or default_tiles, image.overlap, image.crop)


def describe_scale(config: Config, dataset: ShardDataset, geometry: Geometry) -> list[str]:
    """Return the lines that tell the user how the training images are resized."""
    height, width = get_median_size(dataset.get_split("train"))
    canvas_height, canvas_width = geometry.canvas
    if (height, width) == geometry.canvas:
        return []
    scale = math.sqrt(canvas_height * canvas_width / (height * width))
    lines = [
        f"Images of {width}x{height} pixels are resized to {canvas_width}x{canvas_height}, a scale of {scale:.3g}."
    ]
    if geometry != _choose_geometry_for_shape(config, dataset):
        lines.append(
            "They are tiled because the masks show defects that one tile would erase. Only the masks' sizes were read. "
            "--set image.tiles=[1,1] turns tiling off."
        )
    elif scale < SMALL_SCALE:
        lines.append(
            f"Defects narrower than about {MIN_DEFECT_WIDTH / scale:.0f} pixels vanish at this scale. "
            "For smaller ones, use --set image.tiles=[ROWS,COLUMNS]."
        )
    return lines


def load_good_images(images: ResizedImageDataset) -> ResizedImageDataset:
    """Return the distinct good images of the train and val splits of `images.dataset`, sorted by digest."""
    dataset = images.dataset
    records = {record.digest: record for split in ("val", "train") for record in dataset.get_split(split)}
    good_records = [records[digest] for digest in sorted(records) if records[digest].is_good]
    return ResizedImageDataset(dataset, "train", images.geometry, images.value_range, memory=0, records=good_records)


class TrainingData:
    """The training tiles and the teacher's features of them, each cached on the device on request if it fits."""

    def __init__(self, model: Model, images: ResizedImageDataset, device: torch.device) -> None:
        self.model, self.images, self.device = model, images, device
        self.batch_pixels = min(distributed.all_gather_objects(get_batch_pixels(device)))  # the ranks' GPUs may differ
        self.pixels: Tensor | None = None  # uint8 (N, H, W, 3)
        self.features: Features = []  # (N, h, w, C), so that a batch is channels-last

    def split_into_batches(self, stride: int = 1) -> list[tuple[int, ...]]:
        """Return every `stride`-th tile index, in batches that depend on neither the rank count nor the step."""
        batch_size = max(1, self.batch_pixels // math.prod(self.images.geometry.size))
        return list(itertools.batched(range(0, self.images.tile_count, stride), batch_size, strict=False))

    def cache_pixels(self) -> None:
        shape = self.images.tile_count, *self.images.geometry.window, 3
        if math.prod(shape) > self._get_cache_bytes(cpu_bytes=IN_MEMORY_BYTES):
            return
        pixels = torch.empty(shape, dtype=torch.uint8, device=self.device)
        for indices in self.split_into_batches():
            pixels[indices[0] : indices[-1] + 1] = self.read_pixels(indices)
        self.pixels = pixels

    def cache_features(self) -> None:
        tile_count = self.images.tile_count
        first_tile = [level.permute(0, 2, 3, 1) for level in self.read_features([0])]
        if tile_count * sum(level.nbytes for level in first_tile) > self._get_cache_bytes(CPU_FEATURE_CACHE_BYTES):
            return
        cache = [level.new_empty(tile_count, *level.shape[1:]) for level in first_tile]
        for indices in self.split_into_batches():
            for cached_level, level in zip(cache, self.read_features(indices)):
                cached_level[indices[0] : indices[-1] + 1] = level.permute(0, 2, 3, 1)
        self.features = cache

    def read_pixels(self, indices: Sequence[int]) -> Tensor:
        if self.pixels is not None:
            return self.pixels[list(indices)]
        return copy_to_device(torch.from_numpy(self.images.read_tiles(indices)), self.device)

    @torch.no_grad()
    def read_features(self, indices: Sequence[int]) -> Features:
        cached = self.look_up_features(torch.tensor(indices, device=self.device))
        return cached or self.model.teacher(preprocess(self.read_pixels(indices), self.images.geometry))

    def look_up_features(self, indices: Tensor) -> Features | None:
        """Return the cached features of the tiles at `indices`, or None if there is no cache."""
        return [level.index_select(0, indices).permute(0, 3, 1, 2) for level in self.features] or None

    def _get_cache_bytes(self, cpu_bytes: int) -> float:
        if self.device.type != "cuda":
            return cpu_bytes
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        return min(total_bytes * GPU_CACHE_FRACTION, free_bytes / 4)  # other trials may share the GPU
