"""Reads the mask of the pixels that a model ignores, and fits it to the model's canvas."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import ImageOps

from shards.dataset import Record
from shards.errors import UserError
from shards.geometry import Geometry
from shards.images import get_pixels, open_image
from shards.masks import NOISE_LEVEL
from shards.tiling import get_median_size

ASPECT_RATIO_TOLERANCE = 1.02
MAX_MIDTONE_FRACTION = 0.1  # soft edges stay below it, and a photo does not
ADVICE = "Paint the pixels to ignore white, on black."


def read_ignore_mask(path: Path) -> np.ndarray:
    """Return a boolean array that is true where the image at `path` has the brighter of its two tones."""
    brightness = _read_brightness(path)
    low, high = float(brightness.min()), float(brightness.max())
    if high == 0:
        raise UserError(f"{path}: has no white pixel, so the mask would ignore nothing. {ADVICE}")
    if low > high / 2:
        raise UserError(f"{path}: has no black pixel, so the mask would ignore the whole image. {ADVICE}")
    if high <= NOISE_LEVEL and low == 0:  # class ids, such as 0 and 1
        return brightness > 0
    levels = (brightness - low) / (high - low)
    if (np.abs(levels - 0.5) < 0.25).mean() > MAX_MIDTONE_FRACTION:
        raise UserError(f"{path}: has gray or colored regions, so it is not a black and white mask. {ADVICE}")
    return levels > 0.5


def _read_brightness(path: Path) -> np.ndarray:
    """Return the upright image's mean over its channels. Transparent pixels are black."""
    with open_image(path) as image:
        pixels = get_pixels(image)
        brightness = np.atleast_3d(pixels).mean(axis=2, dtype=np.float32)
        if not image.has_transparency_data:
            return brightness
        alpha = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3] / np.float32(255)
    if not brightness.any() and alpha.min() < alpha.max():  # only the alpha channel holds the mask
        return 255 * alpha
    return brightness * alpha


def apply_ignore_mask(geometry: Geometry, mask: np.ndarray, records: Sequence[Record], path: Path) -> Geometry:
    """Return `geometry` with `mask`, which was read from `path`, for images of the sizes in `records`."""
    _check_aspect_ratio(mask.shape, get_median_size(list(records)), path)
    canvas_height, canvas_width = geometry.canvas
    # One axis at a time, because INTER_AREA averages only if no axis is enlarged.
    coverage = cv2.resize(mask.astype(np.float32), (canvas_width, len(mask)), interpolation=cv2.INTER_AREA)
    coverage = cv2.resize(coverage, (canvas_width, canvas_height), interpolation=cv2.INTER_AREA)
    # Resizing spreads a pixel over one pixel of the image or of the canvas, whichever is larger.
    smallest_size = min(record.height for record in records), min(record.width for record in records)
    radii = [math.ceil(max(1, canvas_side / side) - 0.5) for canvas_side, side in zip(geometry.canvas, smallest_size)]
    kernel = np.ones([2 * radius + 1 for radius in radii], np.uint8)
    masked_geometry = geometry.with_ignored(cv2.dilate((coverage > 0).astype(np.uint8), kernel) > 0)
    if np.all(masked_geometry.ignored_in_map):
        raise UserError(f"{path}: leaves no pixel to score at the model's resolution. {ADVICE}")
    return masked_geometry


def _check_aspect_ratio(mask_size: tuple[int, ...], image_size: tuple[int, int], path: Path) -> None:
    (mask_height, mask_width), (height, width) = mask_size, image_size
    stretch = (mask_width / mask_height) / (width / height)
    rounding_error = 1 / min(mask_size)
    if max(stretch, 1 / stretch) > ASPECT_RATIO_TOLERANCE + rounding_error:
        raise UserError(
            f"{path}: the mask is {mask_width}x{mask_height} pixels, but the training images are {width}x{height}, "
            "another aspect ratio. Draw it over a training image."
        )
