"""Input checks: whether an image is blank, badly exposed, blurred or of another product."""

import math
from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from distill.inference.appearance import AppearanceModel
from distill.inference.input_statistics import BRIGHTNESS_QUANTILES, InputStatistics
from distill.inference.prediction import InputFault

BLANK_CONTRAST_RATIO = 0.05  # of the median contrast
BLANK_BRIGHTNESS_RATIO = 0.1  # of the median highlights, for a black frame with sensor noise
# A limit lies (MARGIN + SMALL_SAMPLE_MARGIN / part count) times as far from the median as the TAIL quantile.
TAIL, MARGIN, SMALL_SAMPLE_MARGIN = 0.02, 1.22, 12
# However little the training images vary, a value must fall to this fraction of its median, or rise by the inverse.
BRIGHTNESS_TOLERANCE, DETAIL_TOLERANCE, SHARPNESS_TOLERANCE = 0.75, 0.6, 0.7
MIN_GRAY, MAX_GRAY = 10, 250  # values outside this range are black or clipped
SEVERE_BLUR_RATIO = 0.15  # of the median detail
DEFECT_RANGE_FACTOR = 2  # where good parts vary in brightness, defective ones vary more
MIN_PRODUCT_DISTANCE = 1.25
FOLD_COUNT = 5

type Faults = dict[InputFault, str]  # the warning of each fault


class Limits(BaseModel):
    """The median and the accepted range of some statistics."""

    model_config = ConfigDict(frozen=True)

    median: list[float]
    lower: list[float]
    upper: list[float]

    @classmethod
    def fit(cls, values: np.ndarray, tolerance: float, part_count: int, range_factor: float = 1) -> Self:
        """`values` is (images, statistics). The range extends at least by log(`tolerance`) on both sides."""
        low, median, high = np.quantile(values.astype(float), (TAIL, 0.5, 1 - TAIL), axis=0)
        margin, min_distance = range_factor * (MARGIN + SMALL_SAMPLE_MARGIN / part_count), -math.log(tolerance)
        return cls(
            median=median.tolist(),
            lower=(median - np.maximum(min_distance, margin * (median - low))).tolist(),
            upper=(median + np.maximum(min_distance, margin * (high - median))).tolist(),
        )


class InputReference(BaseModel):
    """Aggregate statistics of the good images of one product. It contains no image."""

    model_config = ConfigDict(frozen=True)

    min_contrast: float
    brightness: Limits
    defect_brightness: Limits
    detail: Limits
    sharpness: Limits
    appearance: AppearanceModel
    max_product_distance: float  # of the most similar half: a defect seldom changes all, but another product does
    max_typical_distance: float  # the mean over the halves, above which the image probably shows a defect

    @classmethod
    def fit(cls, statistics: Sequence[InputStatistics], parts: Sequence[Hashable] | None = None) -> Self:
        """Fit to the images that are not blank. `parts` gives the part of each; by default all differ."""
        min_contrast = BLANK_CONTRAST_RATIO * float(np.median([image.contrast for image in statistics]))
        indices = [index for index, image in enumerate(statistics) if image.contrast >= min_contrast]
        images = [statistics[index] for index in indices]
        part_ids: dict[Hashable, int] = {}
        part_indices = np.array([part_ids.setdefault(parts[i] if parts else i, len(part_ids)) for i in indices])
        descriptors, part_count = np.stack([image.descriptors for image in images]), len(part_ids)
        brightness = np.log1p([image.brightness for image in images])
        max_product_distance, max_typical_distance = _fit_distance_limits(descriptors, part_indices)
        return cls(
            min_contrast=min_contrast,
            brightness=Limits.fit(brightness, BRIGHTNESS_TOLERANCE, part_count),
            defect_brightness=Limits.fit(brightness, BRIGHTNESS_TOLERANCE, part_count, DEFECT_RANGE_FACTOR),
            detail=Limits.fit(np.stack(list(map(_get_detail, images))), DETAIL_TOLERANCE, part_count),
            sharpness=Limits.fit(np.stack(list(map(_get_sharpness, images))), SHARPNESS_TOLERANCE, part_count),
            appearance=AppearanceModel.fit(descriptors),
            max_product_distance=max_product_distance,
            max_typical_distance=max_typical_distance,
        )

    def find_faults(self, image: InputStatistics) -> Faults:
        min_highlights = BLANK_BRIGHTNESS_RATIO * math.expm1(self.brightness.median[-1])
        if image.contrast < self.min_contrast or image.brightness[-1] < min_highlights:
            return {"blank": "blank: the image shows next to nothing. Check the camera, its trigger and the light."}
        distances = self.appearance.compute_distances(image.descriptors)
        limits = self.defect_brightness if distances.mean() > self.max_typical_distance else self.brightness
        brightness_ratio, detail_ratio = _find_brightness_ratio(image, limits), self._find_detail_ratio(image)
        is_clipped = brightness_ratio > 1 and image.brightness[-2] > MAX_GRAY
        # Another product has its own brightness and detail. Only clipping and severe blur can look like one.
        is_other_product = distances.min() > self.max_product_distance
        faults: Faults = {}
        if brightness_ratio != 1 and (is_clipped or not is_other_product):
            faults["exposure"] = (
                f"exposure: the image is too {'dark' if brightness_ratio < 1 else 'bright'}, at "
                f"{brightness_ratio:.0%} of the usual brightness. Check the light and the exposure time."
            )
        if detail_ratio < (SEVERE_BLUR_RATIO if is_other_product else 1) and not is_clipped:
            faults["blur"] = (
                f"blur: the image is blurred, with {detail_ratio:.0%} of the usual fine detail. "
                "Check the focus, the lens and for motion."
            )
        if is_other_product:
            faults["product"] = "product: the image does not look like the training images. It may be another product."
        return faults

    def _find_detail_ratio(self, image: InputStatistics) -> float:
        """Return the relative detail if it is too low, both absolutely and against the coarsest level, else 1.

        A smooth part has little detail at any level, and a large defect adds coarse detail. Neither is blur.
        """
        detail = _get_detail(image)
        is_blurred = (detail < self.detail.lower) & (_get_sharpness(image) < self.sharpness.lower)
        return math.exp((detail - self.detail.median)[is_blurred].min()) if is_blurred.any() else 1


def find_faults(references: Sequence[InputReference], image: InputStatistics) -> Faults:
    """Return the faults of `image` against the one of `references` that it fits best."""
    all_faults = (reference.find_faults(image) for reference in references)
    return min(all_faults, key=lambda faults: ("product" in faults, len(faults)), default={})


def _find_brightness_ratio(image: InputStatistics, limits: Limits) -> float:
    """Return the relative brightness if all quantiles are beyond their limits, else 1. A defect moves only some."""
    brightness = np.log1p(image.brightness)
    log_ratios, max_brightness = brightness - limits.median, math.log1p(MAX_GRAY)
    is_lit = np.array(limits.median) > math.log1p(MIN_GRAY)  # black stays black at any exposure
    can_darken = is_lit & (np.array(BRIGHTNESS_QUANTILES) >= 0.5)  # shadows vary too much between parts
    if can_darken.any() and (brightness < limits.lower)[can_darken].all():
        return math.exp(log_ratios[can_darken].mean())
    can_brighten = is_lit & (np.array(limits.upper) < max_brightness)
    if can_brighten.any() and (brightness > np.minimum(limits.upper, max_brightness))[is_lit].all():
        return math.exp(log_ratios[can_brighten].mean())
    return 1


def _get_detail(image: InputStatistics) -> np.ndarray:
    return image.detail[:-1].ravel()


def _get_sharpness(image: InputStatistics) -> np.ndarray:
    return (image.detail[:-1] - image.detail[-1]).ravel()


def _fit_distance_limits(descriptors: np.ndarray, part_indices: np.ndarray) -> tuple[float, float]:
    """Return the limits of the minimum and of the mean distance of the halves, by cross-validation."""
    folds, part_count = part_indices % FOLD_COUNT, part_indices.max() + 1
    if part_count < 2:
        return MIN_PRODUCT_DISTANCE, MIN_PRODUCT_DISTANCE
    distances = np.concatenate(
        [
            AppearanceModel.fit(descriptors[folds != fold]).compute_distances(descriptors[folds == fold])
            for fold in np.unique(folds)
        ]
    )
    minimum_limit, mean_limit = Limits.fit(np.c_[distances.min(1), distances.mean(1)], 1, part_count).upper
    return max(MIN_PRODUCT_DISTANCE, minimum_limit), mean_limit
