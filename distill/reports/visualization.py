"""Heat maps on a fixed scale: a color always stands for the same multiple of the threshold."""

import cv2
import numpy as np

from distill.inference.prediction import Prediction
from shards.summary import draw_outline

# RGBA by score / threshold: transparent up to 0.5, blue below 1, yellow at 1, red from 2.
COLOR_STOPS = {0.5: (40, 110, 255, 0), 0.75: (40, 170, 255, 70), 1.0: (255, 225, 0, 130), 2.0: (255, 0, 0, 160)}
MAX_RELATIVE_SCORE = max(COLOR_STOPS)


def _create_colormap() -> np.ndarray:
    """Return uint8 (256, 4) colors for relative scores from 0 to `MAX_RELATIVE_SCORE`."""
    relative_scores = np.linspace(0, MAX_RELATIVE_SCORE, 256)
    channels = [np.interp(relative_scores, list(COLOR_STOPS), values) for values in zip(*COLOR_STOPS.values())]
    return np.stack(channels, 1).astype(np.uint8)


COLORMAP = _create_colormap()


def draw_heat_map(image: np.ndarray, prediction: Prediction) -> np.ndarray:
    """Overlay the anomaly map and the outline of its regions on a uint8 RGB `image` of the prediction's size."""
    levels = prediction.anomaly_map * (255 / MAX_RELATIVE_SCORE / max(prediction.threshold, 1e-6))
    colors = COLORMAP[levels.clip(0, 255).astype(np.uint8)]
    opacity = colors[..., 3] / np.float32(255)
    blended = cv2.blendLinear(np.ascontiguousarray(colors[..., :3]), np.ascontiguousarray(image), opacity, 1 - opacity)
    return draw_outline(blended, prediction.mask, (255, 255, 255))
