"""The layers that a page shows for an image: a thumbnail, a transparent heat map, and the outline of the true mask."""

import base64
import io
from typing import Any

import cv2
import numpy as np
from PIL import Image

from distill.inference.preview_size import MAP_PIXELS, fit_size
from distill.reports.visualization import COLORMAP, MAX_RELATIVE_SCORE

SMALL_PIXELS, LARGE_PIXELS = 160 * 160, 400 * 400
JPEG_QUALITY = 75
LEVEL_COUNT = 32  # of a heat map's palette
PEAK_OPACITY = 150
OUTLINE_SIDE = 256  # of the square to which the coordinates of an outline refer


def encode_data_url(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def _encode_image(image: Image.Image, subtype: str, **options: Any) -> str:
    image.save(encoded := io.BytesIO(), subtype, **options)
    return encode_data_url(subtype, encoded.getvalue())


def shrink_image(pixels: np.ndarray, max_pixels: int) -> np.ndarray:
    """Halve, then interpolate. INTER_AREA with a fractional factor is several times slower."""
    height, width = fit_size(pixels.shape, max_pixels)
    while pixels.shape[0] >= 2 * height and pixels.shape[1] >= 2 * width:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (width, height))


def encode_thumbnail(pixels: np.ndarray, max_pixels: int) -> str:
    """Return the data URL of uint8 RGB `pixels`. The page stretches it to the aspect ratio of the original."""
    return _encode_image(Image.fromarray(shrink_image(pixels, max_pixels)), "jpeg", quality=JPEG_QUALITY)


def shrink_map(anomaly_map: np.ndarray) -> np.ndarray:
    """Return a float32 map of about MAP_PIXELS. Max pooling keeps the peak of a small defect."""
    height, width = fit_size(anomaly_map.shape, MAP_PIXELS)
    kernel = np.ones((-(-anomaly_map.shape[0] // height), -(-anomaly_map.shape[1] // width)), np.uint8)
    maxima = cv2.dilate(anomaly_map.astype(np.float32, copy=False), kernel)
    return cv2.resize(maxima, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def pad_cropped_border(values: np.ndarray, crop: float) -> np.ndarray:
    """Extend `values`, which cover the center `crop` of an image, to the whole image with zeros."""
    rows, columns = (round(side * (1 / crop - 1) / 2) for side in values.shape)
    return np.pad(values, ((rows, rows), (columns, columns)))


def draw_heat_layer(anomaly_map: np.ndarray, threshold: float, crop: float) -> Image.Image:
    """Return a transparent palette image.

    A color stands for a fixed multiple of `threshold`. The opacity is full at `threshold`, or at the map's own peak
    if that is lower, so the map of a missed defect shows where the model came closest to rejecting it.
    """
    threshold = max(threshold, 1e-6)
    scores = (shrink_map(anomaly_map) / threshold).clip(max=MAX_RELATIVE_SCORE)
    peak = float(scores.max())
    opaque_score = min(peak, 1.0)
    transparent_score = min((float(np.median(scores)) + opaque_score) / 2, opaque_score - 1e-3)
    level_scores = np.linspace(transparent_score, peak, LEVEL_COUNT)
    palette = COLORMAP[(level_scores * (255 / MAX_RELATIVE_SCORE)).clip(0, 255).astype(np.uint8)]
    palette[:, 3] = np.interp(level_scores, [transparent_score, opaque_score], [0, PEAK_OPACITY])
    levels = (scores - transparent_score) * ((LEVEL_COUNT - 1) / (peak - transparent_score))
    levels = levels.round().clip(0).astype(np.uint8)
    layer = Image.fromarray(pad_cropped_border(levels, crop))
    layer.putpalette(palette.tobytes(), "RGBA")
    return layer


def encode_heat_layer(anomaly_map: np.ndarray, threshold: float, crop: float) -> str:
    return _encode_image(draw_heat_layer(anomaly_map, threshold, crop), "png")


def trace_outline(mask: np.ndarray) -> str:
    """Return the contours of `mask` as an SVG path. No region vanishes, however small."""
    coverage = cv2.resize(mask.astype(np.float32), (OUTLINE_SIDE, OUTLINE_SIDE), interpolation=cv2.INTER_AREA)
    contours, _ = cv2.findContours((coverage > 0).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polygons = (cv2.approxPolyDP(contour, 0.7, closed=True) for contour in contours)
    return "".join(f"M{' '.join(map(str, polygon.ravel()))}Z" for polygon in polygons)
