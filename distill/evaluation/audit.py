"""Detection of blank frames, defects and other products among the images that are labeled good."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from scipy.special import ndtri

from distill.inference.threshold import Exclusion

BLANK_CONTRAST_RATIO = 0.05  # of the median contrast
MAX_OUTLIER_FRACTION = 1 / 3
MIN_INLIER_COUNT = 4
MIN_LOT_SIZE = 10  # the images of a lot this large are also compared with each other
# The fence lies FENCE + FENCE_CORRECTION / part_count**2 robust standard deviations above the median.
FENCE, FENCE_CORRECTION = 6, 400
MIN_RELATIVE_DEVIATION = 0.2  # of the median, since good parts with a speck of dust score twice as high
MIN_HOLDOUT_DEVIATION = 0.08  # the same for held-out distances, whose tail is lighter
MIN_GAP_RATIO = 0.5  # of the distance from the median to the highest inlier


@dataclass(frozen=True)
class GoodImage:
    name: str
    digest: str
    part: Hashable
    category: str
    score: float
    contrast: float = 0.0
    exclusion: Exclusion | None = None
    is_suspect: bool = False  # its score is high, but it still counts for the threshold


def measure_contrast(canvas: np.ndarray) -> float:
    """Return the highest standard deviation among the channels of `canvas`."""
    return float(cv2.meanStdDev(canvas)[1].max())


def group_images(images: Iterable[GoodImage], attribute: str) -> dict[Any, list[GoodImage]]:
    groups = defaultdict(list)
    for image in images:
        groups[getattr(image, attribute)].append(image)
    return dict(groups)


def audit_images(images: Sequence[GoodImage], deviation_floor: float = MIN_RELATIVE_DEVIATION) -> list[GoodImage]:
    """Return `images` with `exclusion` set. Each is compared with the other images of its category."""
    exclusions: dict[GoodImage, Exclusion] = {}
    for category_images in group_images(images, "category").values():
        exclusions |= _find_exclusions(category_images, deviation_floor)
    return [replace(image, exclusion=exclusions.get(image)) for image in images]


def _find_exclusions(images: Sequence[GoodImage], deviation_floor: float) -> dict[GoodImage, Exclusion]:
    min_contrast = BLANK_CONTRAST_RATIO * np.median([image.contrast for image in images])
    exclusions: dict[GoodImage, Exclusion] = {image: "blank" for image in images if image.contrast < min_contrast}
    candidates = [image for image in images if image not in exclusions]
    max_score = find_max_inlier(
        [image.score for image in candidates], [image.part for image in candidates], deviation_floor
    )
    for lot in group_images(candidates, "part").values():
        limit = max_score
        if len(lot) >= MIN_LOT_SIZE:
            limit = min(limit, find_max_inlier([image.score for image in lot], range(len(lot)), deviation_floor))
        exclusions |= {image: "outlier" for image in lot if image.score > limit}
    return exclusions


def find_max_inlier(
    scores: Sequence[float], parts: Sequence[Hashable], deviation_floor: float = MIN_RELATIVE_DEVIATION
) -> float:
    """Return the highest score that is not an outlier.

    Outliers lie beyond a fence that is estimated from the lower scores alone, so several cannot mask each other. They
    must also follow a gap, which a heavy tail of good scores seldom has.
    """
    order = np.argsort(scores).tolist()
    sorted_scores, sorted_parts = np.asarray(scores)[order], [parts[index] for index in order]
    image_counts = Counter(parts)
    weights = np.array([1 / image_counts[part] for part in sorted_parts])
    is_within_fraction = weights.cumsum() >= (1 - MAX_OUTLIER_FRACTION) * len(image_counts)
    median = _compute_quantile(sorted_scores, weights, 0.5)
    is_before_gap = np.diff(sorted_scores) > MIN_GAP_RATIO * (sorted_scores[:-1] - median)
    for last_index in np.flatnonzero(is_within_fraction[:-1] & is_before_gap):
        inliers, inlier_weights = sorted_scores[: last_index + 1], weights[: last_index + 1]
        if len(inliers) >= MIN_INLIER_COUNT and sorted_scores[last_index + 1] > _compute_fence(
            inliers, inlier_weights, deviation_floor
        ):
            return float(inliers[-1])
    return float(sorted_scores[-1])


def _compute_fence(scores: np.ndarray, weights: np.ndarray, deviation_floor: float) -> float:
    median = _compute_quantile(scores, weights, 0.5)
    median_deviation = _compute_quantile(np.abs(scores - median), weights, 0.5)
    upper_deviation = _compute_quantile(scores, weights, 0.75) - median  # larger if the scores are skewed
    standard_deviation = max(median_deviation, upper_deviation) / ndtri(0.75)
    multiplier = FENCE + FENCE_CORRECTION / weights.sum() ** 2
    return median + multiplier * max(standard_deviation, deviation_floor * abs(median))


def _compute_quantile(values: np.ndarray, weights: np.ndarray, probability: float) -> float:
    return float(np.quantile(values, probability, weights=weights, method="inverted_cdf"))
