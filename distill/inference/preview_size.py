"""The sizes of the small images and anomaly maps that reports show."""

import math
from collections.abc import Sequence

MAP_PIXELS = 64 * 64


def fit_size(size: Sequence[int], max_pixels: int) -> tuple[int, int]:
    """Return the height and width of `size`, scaled down to about `max_pixels` if it has more."""
    height, width = size[:2]
    scale = min(1.0, math.sqrt(max_pixels / (height * width)))
    return max(1, round(height * scale)), max(1, round(width * scale))
