"""The default tile grid of a dataset, from the shape of its images and the size of its defects."""

import math

import cv2
import numpy as np

from shards.dataset import Record, ShardDataset
from shards.geometry import MAX_TILES, Geometry

# Widths in pixels of the network's input, as the square root of a region's area.
MIN_DEFECT_WIDTH = 3
TILED_DEFECT_WIDTH = 6
MAX_MASK_COUNT = 64
SMALL_SCALE = 0.25  # below this resize factor, commands warn that small defects vanish


def get_median_size(records: list[Record]) -> tuple[int, int]:
    """Return the median height and the median width."""
    height, width = np.median([(record.height, record.width) for record in records], axis=0)
    return round(height), round(width)


def choose_tiles_for_defects(dataset: ShardDataset, geometry: Geometry) -> tuple[int, int]:
    """Return `geometry.tiles`, or a finer grid if resizing to `geometry.canvas` erases a quarter of the defects."""
    height, width = get_median_size(dataset.get_split("train"))
    canvas_side = math.sqrt(math.prod(geometry.canvas))
    image_side = math.sqrt(height * width)
    if image_side < 2 * canvas_side:
        return geometry.tiles
    relative_widths = _measure_defect_widths(dataset)
    if not relative_widths:
        return geometry.tiles
    small_width = float(np.quantile(relative_widths, 0.25))
    if small_width * canvas_side >= MIN_DEFECT_WIDTH:
        return geometry.tiles
    scale = min(1.0, TILED_DEFECT_WIDTH / (small_width * image_side))
    while math.prod(tiles := _count_tiles((height * scale, width * scale), geometry)) > MAX_TILES:
        scale *= 0.95
    return max(tiles, geometry.tiles, key=math.prod)


def _measure_defect_widths(dataset: ShardDataset) -> list[float]:
    """Return the width of each mask's largest region, relative to its image. Validation masks take precedence."""
    validation_records, test_records = ([r for r in dataset.get_split(split) if r.mask] for split in ("val", "test"))
    records = validation_records or test_records
    widths = []
    for record in records[:: max(1, math.ceil(len(records) / MAX_MASK_COUNT))]:
        mask = dataset.read_mask(record)
        if mask is not None and mask.any():
            region_stats = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2]
            widths.append(math.sqrt(region_stats[1:, cv2.CC_STAT_AREA].max() / mask.size))
    return widths


def _count_tiles(canvas: tuple[float, float], geometry: Geometry) -> tuple[int, int]:
    rows, columns = (
        max(1, 1 + round((side - window) / stride))
        for side, window, stride in zip(canvas, geometry.window, geometry.stride)
    )
    return rows, columns
