"""The mapping of 16-bit pixel values to the 8 bits that the networks take."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from shards.errors import UserError

FULL_RANGE = 65535
MAX_12_BIT_VALUE = 4095
WHITE_LEVELS = (255, 1023, MAX_12_BIT_VALUE, 16383, FULL_RANGE)  # of 8, 10, 12, 14 and 16 bits
NARROW_FRACTION = 1 / 4  # data that spans less of its bit depth gets a range of its own
OUTLIER_DISTANCE = 4  # in spans of a typical image
MAX_FAULTY_CLUSTER_PIXELS = 4
# The fraction of an image's pixels that may be clipped. A defect can exceed a narrow range, but not a bit depth.
MAX_FRACTION_OUTSIDE_BIT_DEPTH = 0.01
MAX_FRACTION_OUTSIDE_NARROW_RANGE = 0.5


class ValueRange(NamedTuple):
    """The 16-bit values that become 0 and 255."""

    black_level: int = 0
    white_level: int = FULL_RANGE

    @property
    def span(self) -> int:
        return self.white_level - self.black_level

    @property
    def is_bit_depth(self) -> bool:
        return self.black_level == 0 and self.white_level in WHITE_LEVELS


def measure_value_range(pixels: np.ndarray) -> ValueRange:
    """Return the lowest and highest value of a uint16 image, ignoring hot and dead pixels."""
    filtered = _apply_median_filter(pixels)
    interior = filtered[1:-1, 1:-1] if min(pixels.shape[:2]) > 2 else filtered  # the filter repeats border pixels
    return ValueRange(int(interior.min()), int(interior.max()))


def choose_white_level(peak: int) -> int:
    """Return the highest value of the smallest bit depth that holds `peak`. Zero means that no image is 16-bit."""
    return next(level for level in WHITE_LEVELS if peak <= level) if peak else FULL_RANGE


def choose_value_range(peak: int, ranges_by_category: Iterable[Sequence[ValueRange]]) -> ValueRange:
    """Return the bit depth that holds `peak`, or a narrower range if the training images use little of it.

    `ranges_by_category` has the measured range of each 16-bit training image.
    """
    bit_depth = ValueRange(0, choose_white_level(peak))
    category_ranges = [_merge_without_outliers(ranges) for ranges in ranges_by_category if ranges]
    if not category_ranges or bit_depth.span == 255:
        return bit_depth
    black_levels, white_levels = zip(*category_ranges)
    used_range = ValueRange(min(black_levels), max(white_levels))
    return _add_margin(used_range) if used_range.span < NARROW_FRACTION * bit_depth.span else bit_depth


def _merge_without_outliers(ranges: Sequence[ValueRange]) -> ValueRange:
    """Return the union of `ranges`, without the levels of a black frame or a saturated reflection."""
    black_levels, white_levels = np.array(ranges).T
    typical_black, typical_white = np.median(black_levels), np.median(white_levels)
    max_distance = OUTLIER_DISTANCE * max(typical_white - typical_black, 255)
    black_level = black_levels[black_levels >= typical_black - max_distance].min()
    white_level = white_levels[white_levels <= typical_white + max_distance].max()
    return ValueRange(int(black_level), int(white_level))


def _add_margin(value_range: ValueRange) -> ValueRange:
    """Widen `value_range` to round levels, and to at least 256 values, so that noise is not amplified."""
    step = 2 ** int(math.log2(max(value_range.span, 256) / 16))
    margin = max(step / 2, (255 - value_range.span) / 2)
    black_level = max(0, math.floor((value_range.black_level - margin) / step) * step)
    white_level = max(black_level + 256, math.ceil((value_range.white_level + margin) / step) * step)
    return ValueRange(black_level, min(white_level, FULL_RANGE))


def check_value_range(pixels: np.ndarray, value_range: ValueRange) -> None:
    """Raise `UserError` for 10- or 12-bit `pixels`, which would be almost black in the full `value_range`."""
    if pixels.dtype == np.uint8 or value_range != ValueRange():
        return
    is_scaled_8_bit = not (pixels % 257).any()
    if not is_scaled_8_bit and measure_value_range(pixels).white_level <= MAX_12_BIT_VALUE:
        raise UserError("looks like 10- or 12-bit data, but the model was trained on 8-bit or full-range images.")


def check_pixels_in_range(pixels: np.ndarray, value_range: ValueRange) -> None:
    """Raise `UserError` if more of `pixels` are outside `value_range` than faulty pixels or a defect explain."""
    max_fraction = MAX_FRACTION_OUTSIDE_BIT_DEPTH if value_range.is_bit_depth else MAX_FRACTION_OUTSIDE_NARROW_RANGE
    fraction = _find_outside_pixels(pixels, value_range).mean()
    if fraction > max_fraction:
        raise UserError(
            f"has values from {pixels.min()} to {pixels.max()}, but the training images' range ends at "
            f"{value_range.white_level} and starts at {value_range.black_level}: {fraction:.0%} of its pixels are "
            "outside. Check the camera's bit depth and exposure."
        )


def to_uint8(pixels: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Scale `value_range` to 0-255. Outside it, isolated pixels are interpolated and larger regions are clipped."""
    is_outside = _find_outside_pixels(pixels, value_range)
    if is_outside.any():
        pixels = _repair_faulty_pixels(pixels, is_outside).clip(*value_range)
    scale = np.float32(255 / max(1, value_range.span))
    return np.rint((pixels - value_range.black_level) * scale).astype(np.uint8)


def _find_outside_pixels(pixels: np.ndarray, value_range: ValueRange) -> np.ndarray:
    is_outside = (pixels < value_range.black_level) | (pixels > value_range.white_level)
    return is_outside.any(axis=2) if is_outside.ndim == 3 else is_outside


def _repair_faulty_pixels(pixels: np.ndarray, is_outside: np.ndarray) -> np.ndarray:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_outside.astype(np.uint8))
    is_small = statistics[:, cv2.CC_STAT_AREA] <= MAX_FAULTY_CLUSTER_PIXELS
    is_faulty = is_outside & is_small[labels.astype(np.intp)]
    repaired = pixels.copy()
    repaired[is_faulty] = _apply_median_filter(pixels)[is_faulty]
    return repaired


def _apply_median_filter(pixels: np.ndarray) -> np.ndarray:
    return cv2.medianBlur(np.ascontiguousarray(pixels), 3)
