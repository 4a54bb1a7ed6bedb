"""The pixel statistics of a canvas that the input checks compare with those of the training images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from shards.geometry import Geometry

THUMBNAIL_SIDE = 32
PYRAMID_LEVEL_COUNT = 3
DERIVATIVE_ORDERS = ((2, 0), (0, 2), (1, 1))  # in x and y; motion blur lowers only some of them
BRIGHTNESS_QUANTILES = (0.05, 0.5, 0.95, 0.995)
# The change of each kind of descriptor feature that counts as 1, in a product that does not vary at all.
TONE_UNIT, COLOR_UNIT, LOG_GRADIENT_UNIT = 0.05, 0.03, 0.15
GRADIENT_QUANTILES = (0.25, 0.5, 0.75, 0.9, 0.98)


@dataclass(frozen=True)
class InputStatistics:
    contrast: float  # the standard deviation of the gray values
    brightness: np.ndarray  # the gray values at BRIGHTNESS_QUANTILES
    detail: np.ndarray  # (levels, derivatives): the logarithm of the RMS derivative, relative to the brightness
    descriptors: np.ndarray  # (4, features), of the upper, lower, left and right half; independent of the exposure


class _InputMeter:
    """Measures canvases of one size. No pixel that is true in `ignored` affects the result."""

    def __init__(self, ignored: np.ndarray | None) -> None:
        self._region = slice(None), slice(None)
        self._mask: np.ndarray | None = None
        self._level_masks: list[np.ndarray | None] = [None] * PYRAMID_LEVEL_COUNT
        if ignored is not None:
            left, top, width, height = cv2.boundingRect((~ignored).astype(np.uint8))
            self._region = slice(top, top + height), slice(left, left + width)
            self._mask = (~ignored[self._region]).astype(np.uint8)
            # A derivative counts only if its kernel covers no ignored pixel.
            levels = _build_pyramid(ignored[self._region].astype(np.float32))
            self._level_masks = [(cv2.dilate(level, np.ones((3, 3))) == 0).astype(np.uint8) for level in levels]

    def measure(self, canvas: np.ndarray) -> InputStatistics:
        pixels = canvas[self._region]
        if self._mask is not None:  # unlike a constant, the mean color follows the exposure
            mean_color = cv2.mean(pixels, self._mask)[:3]
            pixels = cv2.copyTo(pixels, self._mask, np.tile(np.array(mean_color, np.uint8), (*self._mask.shape, 1)))
        gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        thumbnail = _create_thumbnail(pixels)
        brightness = _get_quantiles(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)[None], BRIGHTNESS_QUANTILES)[0]
        white_level = max(brightness[2], brightness[3] / 2) + 1  # the second applies to a small part on black
        detail = [
            [_compute_rms(cv2.Sobel(level, cv2.CV_32F, *orders), mask) for orders in DERIVATIVE_ORDERS]
            for level, mask in zip(_build_pyramid(gray.astype(np.float32)), self._level_masks)
        ]
        return InputStatistics(
            contrast=float(cv2.meanStdDev(gray, mask=self._mask)[1][0, 0]),
            brightness=brightness,
            detail=np.log((np.array(detail) + 0.01) / white_level),
            descriptors=_describe_halves(thumbnail / white_level),
        )


def measure_input(canvas: np.ndarray, geometry: Geometry) -> InputStatistics:
    """Return the statistics of the uint8 (H, W, 3) `canvas`, without the pixels that `geometry` ignores."""
    return _get_meter(geometry).measure(canvas)


@lru_cache(maxsize=8)
def _get_meter(geometry: Geometry) -> _InputMeter:
    return _InputMeter(geometry.ignored)


def _build_pyramid(image: np.ndarray) -> list[np.ndarray]:
    levels = [image]
    while len(levels) < PYRAMID_LEVEL_COUNT:
        levels.append(cv2.pyrDown(levels[-1]))
    return levels


def _compute_rms(image: np.ndarray, mask: np.ndarray | None) -> float:
    pixel_count = image.size if mask is None else max(1, cv2.countNonZero(mask))
    return cv2.norm(image, cv2.NORM_L2, mask) / pixel_count**0.5


def _create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    while min(pixels.shape[:2]) >= 4 * THUMBNAIL_SIDE:  # OpenCV is much faster at a factor of 2
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels.astype(np.float32), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)


def _describe_halves(thumbnail: np.ndarray) -> np.ndarray:
    """Return the tone, color, layout and gradient features of each half of `thumbnail`."""
    middle, transposed = THUMBNAIL_SIDE // 2, thumbnail.swapaxes(0, 1)
    halves = np.stack([thumbnail[:middle], thumbnail[middle:], transposed[:middle], transposed[middle:]])
    gray = cv2.cvtColor(np.concatenate(halves), cv2.COLOR_RGB2GRAY).reshape(halves.shape[:3])  # (4, 16, 32)
    coarse = _average_blocks(gray, 4)
    layout = _average_blocks(coarse, 2).reshape(len(gray), -1)
    gradients = [np.diff(gray, order, axis) for order in (1, 2) for axis in (1, 2)]
    log_gradients = [
        *(np.log(_get_quantiles(np.abs(gradient), GRADIENT_QUANTILES) + 0.01) for gradient in gradients),
        np.log(_get_quantiles(np.abs(np.diff(gradients[0], axis=2)), (0.5, 0.9, 0.98)) + 0.01),
        *(np.log(_get_quantiles(np.abs(np.diff(coarse, axis=axis)), (0.25, 0.75, 0.98)) + 0.02) for axis in (1, 2)),
    ]
    features = [
        _get_quantiles(gray, (0.1, 0.25, 0.5, 0.75)) / TONE_UNIT,
        (layout - layout.mean(1, keepdims=True)) / TONE_UNIT,
        *(_get_quantiles(halves[..., channel] - gray, (0.1, 0.5, 0.9)) / COLOR_UNIT for channel in (0, 2)),
        np.hstack(log_gradients) / LOG_GRADIENT_UNIT,
    ]
    return np.hstack(features)


def _average_blocks(images: np.ndarray, side: int) -> np.ndarray:
    count, height, width = images.shape
    return images.reshape(count, height // side, side, width // side, side).mean((2, 4))


def _get_quantiles(images: np.ndarray, probabilities: Sequence[float]) -> np.ndarray:
    """(N, ...) -> (N, probabilities). At this size, `np.quantile` is several times slower than sorting."""
    values = np.sort(images.reshape(len(images), -1))
    return values[:, [round(probability * (values.shape[1] - 1)) for probability in probabilities]]
