"""The decision threshold: a finite-sample quantile of the scores of good parts."""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator
from scipy.special import betaincinv

from distill.inference.input_checks import InputReference
from distill.inference.threshold_text import describe_threshold
from shards.errors import UserError

TOLERANCE = 1e-9
# Keeps the verdict of the image that set the threshold independent of rounding.
RELATIVE_MARGIN = 1e-4
INTERVAL_QUANTILES = (0.025, 0.975)

ID_FIELDS = {"threshold", "requested_rate", "supported_rate", "images", "repeats"}  # a change alters stored ids
DIGEST_FIELDS = {"files", "part_by_digest", "validation_digests", "calibration_digests"}
IMAGE_FIELDS = DIGEST_FIELDS | {"threshold_image", "excluded"}
UNSUMMARIZED_FIELDS = DIGEST_FIELDS | {"by_category", "defects", "input_reference"}

type Exclusion = Literal["blank", "outlier", "suspect"]


class ExcludedImage(BaseModel):
    """An image that is labeled good, but that the audit or the model rejected. A suspect still sets the threshold."""

    name: str
    score: float
    reason: Exclusion

    def describe(self) -> str:
        if self.reason == "suspect":
            return f"Suspected: {self.name} has an unusually high score ({self.score:.3f}). Check its label."
        cause = "is a blank frame" if self.reason == "blank" else "scores far above the other good images"
        return f"Excluded from the threshold: {self.name} {cause} (score {self.score:.3f}). Check its label."


class Calibration(BaseModel):
    """A pooled model's thresholds are in `by_category`. Its own threshold and rates are their maxima."""

    model_config = ConfigDict(frozen=True)

    threshold: float  # a score above it is a defect
    requested_rate: float
    supported_rate: float  # the expected false-alarm rate on images of new good parts
    images: int
    files: dict[str, str] = {}  # pixel digests by path; empty if validation images set the threshold
    repeats: str | None = None  # of an INT8 export: the id of the run's calibration, which is also its own
    by_category: dict[str, Calibration] = {}
    # Format 1 has none of the following fields.
    parts: int | None = None
    is_fallback: bool = False  # of a category without good validation images, which uses those of all categories
    threshold_image: str | None = None
    excluded: list[ExcludedImage] = []
    part_by_digest: dict[str, int] = {}  # of the images that set the threshold
    validation_digests: list[str] | None = None  # of the run's validation split
    calibration_digests: list[str] = []  # of the images that `distill calibrate` has scored, in any call
    # Format 2 has none of the following fields.
    reference_scores: list[float] = []  # ascending; one for each good part, or for a random sample of them
    is_in_sample: bool = False  # the model was fitted to the good images, so their scores support no rate
    origin: Literal["false_alarm_rate", "miss_rate", "manual"] = "false_alarm_rate"  # what determined the threshold
    defects: Calibration | None = None  # of the origin "miss_rate": a fit to the negated scores of defective images
    input_reference: InputReference | None = None  # of the images of `distill calibrate`, if they fail the checks

    @model_validator(mode="before")
    @classmethod
    def _read_summary(cls, fields: Any) -> Any:
        """`summarize` omits an unknown rate, without which the id cannot be computed again."""
        if isinstance(fields, dict) and "id" in fields and fields.get("supported_rate") is None:
            return fields | {"supported_rate": 1.0, "repeats": fields["id"]}
        return fields

    @classmethod
    def fit(
        cls, good_scores: Sequence[float], rate: float, parts: Sequence[Hashable] | None = None, **fields: Any
    ) -> Self:
        """Return the lowest threshold whose expected false-alarm rate is at most `rate`, or else the highest score.

        A new part exceeds the k-th of n parts with probability 1 - k / (n + 1). `parts` gives the part of each score,
        and the scores of one part share a weight of 1.
        """
        parts = range(len(good_scores)) if parts is None else parts
        image_counts = Counter(parts)
        order = np.argsort(good_scores).tolist()
        ranks = np.cumsum([1 / image_counts[parts[index]] for index in order])
        required_rank = (len(image_counts) + 1) * (1 - rate)
        index = min(int(np.searchsorted(ranks, required_rank - TOLERANCE)), len(order) - 1)
        score = float(good_scores[order[index]])
        return cls(
            threshold=add_margin(score),
            requested_rate=rate,
            supported_rate=1 - float(ranks[index]) / (len(image_counts) + 1),
            images=len(order),
            parts=len(image_counts),
            **fields,
        )

    @classmethod
    def combine(cls, by_category: dict[str, Calibration]) -> Self:
        """Return the calibration of a pooled model."""
        calibrations = by_category.values()
        own_calibrations = [calibration for calibration in calibrations if not calibration.is_fallback]
        return cls(
            threshold=max(calibration.threshold for calibration in calibrations),
            requested_rate=max(calibration.requested_rate for calibration in calibrations),
            supported_rate=max(calibration.supported_rate for calibration in calibrations),
            images=sum(calibration.images for calibration in own_calibrations),
            parts=sum(calibration.part_count for calibration in own_calibrations),
            by_category=dict(sorted(by_category.items())),
            is_in_sample=any(calibration.is_in_sample for calibration in calibrations),
        )

    def as_in_sample(self) -> Self:
        by_category = {name: calibration.as_in_sample() for name, calibration in self.by_category.items()}
        return self.model_copy(update={"is_in_sample": True, "by_category": by_category})

    def with_manual_threshold(self, threshold: float) -> Self:
        """Return a copy with `threshold`, and the false-alarm rate that `reference_scores` give it."""
        fields = {"threshold": threshold, "origin": "manual", "defects": None, "threshold_image": None}
        updated = self.model_copy(update=fields)
        # The rate of the next lower reference score, which is an upper bound.
        rate = (updated.rejected_count + 1) / (len(self.reference_scores) + 1)
        return updated.model_copy(update={"supported_rate": rate})

    def with_miss_rate(self, defects: Calibration) -> Self:
        fields = {"origin": "miss_rate", "defects": defects, "threshold_image": defects.threshold_image}
        return self.with_manual_threshold(-defects.threshold).model_copy(update=fields)

    def replace_thresholds(self, updates: dict[str | None, Calibration]) -> Calibration:
        """Return a calibration with `updates` by category. It keeps the record of the images that the run has used."""
        by_category = {name: updates.get(name, calibration) for name, calibration in self.by_category.items()}
        updated = self.combine(by_category) if by_category else updates[None]
        history = {"validation_digests": self.validation_digests, "calibration_digests": self.calibration_digests}
        return updated.model_copy(update=history)

    def select_category(self, category: str | None = None) -> Calibration:
        """Return the calibration for an image of `category`. Only a pooled model reads `category`, and requires it."""
        if not self.by_category:
            return self
        if category not in self.by_category:
            cause = f"has none for '{category}'" if category else "needs the image's category"
            raise UserError(
                f"The model has a threshold for each category ({', '.join(self.by_category)}), and {cause}."
            )
        return self.by_category[category]

    def get_threshold(self, category: str | None = None) -> float:
        return self.select_category(category).threshold

    def is_defect(self, scores: Any, category: str | None = None) -> Any:
        """Return the verdict of one score, or the verdicts of an array of scores."""
        return scores > self.get_threshold(category)

    def get_passed_scores(self) -> list[float]:
        """Return the reference scores that are distributed like those of new good parts that pass.

        The score that set the threshold is not among them, because it is the maximum by construction.
        """
        if not self.has_held_out_scores:
            return []
        return [score for score in self.reference_scores if add_margin(score) < self.threshold]

    def list_calibrations(self) -> list[tuple[str | None, Calibration]]:
        """Return each category with its calibration. The only category of a model that is not pooled is None."""
        return [*self.by_category.items()] or [(None, self)]

    def without_paths(self) -> Self:
        """Return a copy with the same `id`, and no name, path or digest of any image."""
        fields = {name: value for name, value in self if name not in IMAGE_FIELDS}
        fields["by_category"] = {name: calibration.without_paths() for name, calibration in self.by_category.items()}
        fields["defects"] = self.defects and self.defects.without_paths()
        return type(self)(**fields)

    def summarize(self) -> dict[str, Any]:
        """Return the entry of metrics.json. `model_validate` reads it back, with all that `describe` needs."""
        unused_fields = {"reference_scores"} if self.origin == "false_alarm_rate" else set()
        return self.model_dump(exclude=UNSUMMARIZED_FIELDS | unused_fields) | {
            "id": self.id,
            "supported_rate": self.stated_rate,
            "rate_interval": None if self.by_category or self.stated_rate is None else list(self.rate_interval),
            "defects": self.defects and self.defects.summarize(),
            "by_category": {name: calibration.summarize() for name, calibration in self.by_category.items()},
        }

    @property
    def id(self) -> str:
        content = self.model_dump_json(include=ID_FIELDS)
        content += "".join(name + calibration.id for name, calibration in self.by_category.items())
        return self.repeats or hashlib.sha256(content.encode()).hexdigest()[:8]

    @property
    def part_count(self) -> int:
        return self.parts or self.images

    @property
    def min_part_count(self) -> int:
        return get_min_part_count(self.requested_rate)

    @property
    def has_held_out_scores(self) -> bool:
        """Whether `reference_scores` are distributed like the scores of new good parts."""
        return bool(self.reference_scores) and not (self.is_in_sample or self.is_fallback)

    @property
    def rejected_count(self) -> int:
        return sum(score > self.threshold for score in self.reference_scores)

    @property
    def stated_rate(self) -> float | None:
        """`supported_rate`, or None if no held-out good image supports it."""
        if self.by_category:
            is_known = all(calibration.stated_rate is not None for calibration in self.by_category.values())
        elif self.origin == "false_alarm_rate":
            is_known = not self.is_in_sample
        else:
            is_known = self.has_held_out_scores
        return self.supported_rate if is_known else None

    @property
    def rate_interval(self) -> tuple[float, float]:
        """The 95% interval of this threshold's true false-alarm rate, which follows a beta distribution."""
        if self.origin != "false_alarm_rate":  # Clopper-Pearson, because the threshold is not a reference score
            rejected, passed = self.rejected_count, len(self.reference_scores) - self.rejected_count
            low, high = betaincinv([rejected, rejected + 1], [passed + 1, passed], INTERVAL_QUANTILES)
            return float(low) if rejected else 0.0, float(high) if passed else 1.0
        rank = (1 - self.supported_rate) * (self.part_count + 1)
        low, high = betaincinv(self.part_count + 1 - rank, rank, INTERVAL_QUANTILES)
        return float(low), float(high)

    @property
    def has_too_few_parts(self) -> bool:
        if self.by_category:
            return any(calibration.has_too_few_parts for calibration in self.by_category.values())
        return self.origin == "false_alarm_rate" and self.supported_rate > self.requested_rate + TOLERANCE

    def describe(self) -> str:
        """Return one line for each threshold."""
        if not self.by_category:
            return f"Threshold {describe_threshold(self)} Calibration {self.id}."
        lines = [f"  {name}: {describe_threshold(calibration)}" for name, calibration in self.by_category.items()]
        return "\n".join([f"Thresholds by category (calibration {self.id}):", *lines])

    def describe_threshold_images(self) -> list[str]:
        return [
            f"The threshold{f' of {category}' if category else ''} is the score of {calibration.threshold_image}."
            for category, calibration in self.list_calibrations()
            if calibration.threshold_image
        ]

    def describe_exclusions(self) -> list[str]:
        return [image.describe() for _, calibration in self.list_calibrations() for image in calibration.excluded]


def add_margin(score: float) -> float:
    return score + RELATIVE_MARGIN * max(1, abs(score))


def get_min_part_count(rate: float) -> int:
    """Return the number of parts that the false-alarm rate `rate` needs."""
    return max(1, math.ceil(1 / rate - 1 - TOLERANCE))
