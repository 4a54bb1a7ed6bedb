"""The result for one image: score, verdict, anomaly map and defect regions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from shards.geometry import Geometry

type InputFault = Literal["blank", "exposure", "blur", "product"]
INPUT_FAULTS: tuple[InputFault, ...] = ("blank", "exposure", "blur", "product")


@dataclass(frozen=True)
class Box:
    """The bounding box of a connected defect region, in pixels of the original image."""

    x: int
    y: int
    width: int
    height: int
    area: int
    peak: float


@dataclass(frozen=True)
class Prediction:
    score: float
    threshold: float
    size: tuple[int, int]  # the original image's height and width
    canvas_map: np.ndarray
    geometry: Geometry
    warnings: tuple[str, ...] = ()
    category: str | None = None  # whose threshold applies, if the model is pooled
    # Each rejects the image whatever its score, and has one of the first warnings.
    input_faults: tuple[InputFault, ...] = ()
    canvas: np.ndarray | None = None  # the model's input, uint8 (H, W, 3)

    @property
    def verdict(self) -> Literal["good", "defect"]:
        return "defect" if self.score > self.threshold or self.input_faults else "good"

    @property
    def scale(self) -> float:
        """The factor by which the image was resized for the model, as the geometric mean over both axes."""
        return math.sqrt(math.prod(self.geometry.canvas) / math.prod(self.size))

    @cached_property
    def anomaly_map(self) -> np.ndarray:
        """Pixel scores at the original size. A border that the model crops gets the minimum score."""
        rows, columns = self.geometry.get_visible_slices(*self.size)
        anomaly_map = np.full(self.size, self.canvas_map.min(), np.float32)
        visible_height, visible_width = anomaly_map[rows, columns].shape
        anomaly_map[rows, columns] = cv2.resize(self.canvas_map, (visible_width, visible_height))
        return anomaly_map

    @cached_property
    def mask(self) -> np.ndarray:
        """The pixels above the threshold. There is at least one for a defect, and none for a good image.

        If only an input fault rejects the image, the region is all of it that the model scores.
        """
        if self.verdict == "good":
            return np.zeros(self.size, bool)
        if self.score <= self.threshold:
            mask, ignored = np.zeros(self.size, bool), self.geometry.resize_ignored(*self.size)
            mask[self.geometry.get_visible_slices(*self.size)] = True if ignored is None else ~ignored
            return mask
        return self.anomaly_map >= min(self.threshold, self.anomaly_map.max())  # resizing can lower the peak

    @cached_property
    def boxes(self) -> list[Box]:
        """The regions of `mask`, in descending order of peak score."""
        label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(self.mask.astype(np.uint8))
        peaks = np.full(label_count, -np.inf)
        np.maximum.at(peaks, labels[self.mask], self.anomaly_map[self.mask])
        regions = zip(statistics[1:].tolist(), peaks[1:].tolist())  # label 0 is the background
        boxes = [Box(x, y, width, height, area, peak) for (x, y, width, height, area), peak in regions]
        return sorted(boxes, key=lambda box: -box.peak)
