"""How an image becomes network inputs: resized to a canvas, then cropped or cut into overlapping tiles."""

import base64
from dataclasses import dataclass, field, replace
from functools import lru_cache

import cv2
import numpy as np

from shards.images import decode_image, encode_png

MAX_TILES = 256
MAX_DISTORTION = 2  # of the aspect ratio, before an image is tiled
BATCH_PIXELS = 8 * 256 * 256
FILL_VALUE = 128  # of ignored pixels


@dataclass(frozen=True)
class Geometry:
    """Pairs are (vertical, horizontal)."""

    size: tuple[int, int]
    tiles: tuple[int, int] = (1, 1)
    overlap: float = 0.25
    crop: float = 1.0
    ignore_mask: str | None = field(default=None, repr=False)  # a PNG file of the canvas's size, in Base64

    @property
    def tile_count(self) -> int:
        return self.tiles[0] * self.tiles[1]

    @property
    def window(self) -> tuple[int, int]:
        """The size of a tile before its center crop."""
        return round(self.size[0] / self.crop), round(self.size[1] / self.crop)

    @property
    def stride(self) -> tuple[int, int]:
        return self.window[0] - int(self.size[0] * self.overlap), self.window[1] - int(self.size[1] * self.overlap)

    @property
    def canvas(self) -> tuple[int, int]:
        """The size that the whole image is resized to."""
        height = self.window[0] + (self.tiles[0] - 1) * self.stride[0]
        width = self.window[1] + (self.tiles[1] - 1) * self.stride[1]
        return height, width

    def get_tile_slices(self, index: int) -> tuple[slice, slice]:
        """Return the canvas region of the tile at `index`, in row-major order."""
        row, column = divmod(index, self.tiles[1])
        top, left = row * self.stride[0], column * self.stride[1]
        return slice(top, top + self.window[0]), slice(left, left + self.window[1])

    def get_visible_slices(self, height: int, width: int) -> tuple[slice, slice]:
        """Return the region of a `height` x `width` image that the center crop keeps."""
        top, left = (round(side * (1 - self.crop) / 2) for side in (height, width))
        return slice(top, height - top), slice(left, width - left)

    def with_ignored(self, ignored: np.ndarray) -> Geometry:
        return replace(self, ignore_mask=base64.b64encode(encode_png(ignored)).decode())

    @property
    def ignored(self) -> np.ndarray | None:
        """The canvas pixels that never count, as a read-only boolean array, or None if all count."""
        return None if self.ignore_mask is None else _decode_mask(self.ignore_mask)

    @property
    def ignored_in_map(self) -> np.ndarray | None:
        """`ignored` after the center crop, in the shape of an anomaly map."""
        ignored = self.ignored
        if ignored is None or self.crop == 1:
            return ignored
        top, left = ((window_side - side) // 2 for window_side, side in zip(self.window, self.size))
        return ignored[top : top + self.size[0], left : left + self.size[1]]

    def resize_ignored(self, height: int, width: int) -> np.ndarray | None:
        """Return `ignored_in_map` in the size of the visible region of a `height` x `width` image."""
        if (ignored := self.ignored_in_map) is None:
            return None
        rows, columns = self.get_visible_slices(height, width)
        size = columns.stop - columns.start, rows.stop - rows.start
        return cv2.resize(ignored.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) > 0

    def fill_ignored(self, canvas: np.ndarray) -> np.ndarray:
        """Return the uint8 (..., H, W, 3) `canvas` with a constant in its ignored pixels."""
        ignored = self.ignored
        return canvas if ignored is None else np.where(ignored[..., None], np.uint8(FILL_VALUE), canvas)

    def select_scored_pixels(self, canvas: np.ndarray) -> np.ndarray:
        """Return the pixels of the (H, W, 3) `canvas` that are not ignored, as an image of any shape."""
        ignored = self.ignored
        return canvas if ignored is None else canvas[~ignored][:, None]


@lru_cache(maxsize=4)
def _decode_mask(text: str) -> np.ndarray:
    mask = decode_image(base64.b64decode(text))[..., 0] > 0
    mask.flags.writeable = False
    return mask


def choose_tile_grid(image_size: tuple[float, float], size: tuple[int, int], overlap: float) -> tuple[int, int]:
    """Return one tile, or the row or column of tiles that keeps an aspect ratio that one tile would distort."""
    relative_aspect_ratio = (image_size[1] / image_size[0]) / (size[1] / size[0])
    distortion = max(relative_aspect_ratio, 1 / relative_aspect_ratio)
    if distortion <= MAX_DISTORTION:
        return 1, 1
    tile_count = min(MAX_TILES, 1 + round((distortion - 1) / (1 - overlap)))
    return (1, tile_count) if relative_aspect_ratio > 1 else (tile_count, 1)


def choose_batch_size(geometry: Geometry) -> int:
    """Return the number of images whose tiles have about BATCH_PIXELS pixels."""
    pixels_per_image = geometry.tile_count * geometry.size[0] * geometry.size[1]
    return max(1, BATCH_PIXELS // pixels_per_image)
