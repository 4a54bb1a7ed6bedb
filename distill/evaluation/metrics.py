"""Image metrics from scores, and pixel metrics from histograms of constant size."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

METRIC_NAMES = ("image_auroc", "pixel_auroc", "aupro", "image_f1", "image_accuracy", "false_alarm_rate", "miss_rate")
# All but pixel_iou are independent of the model's threshold. Older runs did not store them.
PRECISION_METRIC_NAMES = ("image_ap", "image_f1_max", "pixel_ap", "pixel_f1_max", "pixel_iou", "pixel_iou_max")
MAX_FPR = 0.3
# Bins are uniform in asinh(score): narrow around 0, where most scores lie, with a range that covers any outlier.
BIN_COUNT = 2**15
MIN_BIN_EDGE, MAX_BIN_EDGE = -8.0, 12.0

type Metrics = dict[str, float | None]


def compute_image_auroc(good_scores: np.ndarray, defect_scores: np.ndarray) -> float | None:
    if not len(good_scores) or not len(defect_scores):
        return None
    sorted_scores = np.sort(good_scores)
    lower_counts = np.searchsorted(sorted_scores, defect_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_scores, defect_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / (2 * len(good_scores)))


def _compute_ap_and_best_f1(good_counts: np.ndarray, defect_counts: np.ndarray) -> tuple[float, float]:
    """Return the average precision and the highest F1 of any threshold, from counts by ascending score."""
    false_positives, true_positives = good_counts[::-1].cumsum(), defect_counts[::-1].cumsum()
    positives, defect_count = true_positives + false_positives, true_positives[-1]
    average_precision = (defect_counts[::-1] * true_positives / np.maximum(positives, 1)).sum() / defect_count
    return min(1.0, float(average_precision)), float((2 * true_positives / (positives + defect_count)).max())


def _count_by_score(scores: np.ndarray, is_good: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of good and of defective images with each distinct score, ascending."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return np.bincount(ranks, is_good), np.bincount(ranks, ~is_good)


def compute_roc_curve(scores: np.ndarray, is_good: np.ndarray) -> np.ndarray | None:
    """Return the false-positive and true-positive rates, by descending threshold."""
    return _accumulate_rates(np.stack(_count_by_score(scores, is_good)))


def _accumulate_rates(counts: np.ndarray) -> np.ndarray | None:
    """Return the fraction of each row of `counts` above each descending threshold, or None if a row is empty."""
    if not counts.any(axis=1).all():
        return None
    cumulative_counts = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    return cumulative_counts / cumulative_counts[:, -1:]


def compute_image_metrics(scores: np.ndarray, is_good: np.ndarray, is_rejected: np.ndarray) -> Metrics:
    """Each array has one value for each image. A metric that is undefined on these images is None."""
    good_count, defect_count = int(is_good.sum()), int((~is_good).sum())
    false_positives, true_positives = int((is_rejected & is_good).sum()), int((is_rejected & ~is_good).sum())
    true_negatives = good_count - false_positives
    has_both_classes = good_count and defect_count
    ap, best_f1 = _compute_ap_and_best_f1(*_count_by_score(scores, is_good)) if has_both_classes else (None, None)
    return {
        "image_auroc": compute_image_auroc(scores[is_good], scores[~is_good]),
        "image_f1": 2 * true_positives / (true_positives + false_positives + defect_count) if defect_count else None,
        "image_accuracy": (true_positives + true_negatives) / len(scores) if len(scores) else None,
        "false_alarm_rate": false_positives / good_count if good_count else None,
        "miss_rate": 1 - true_positives / defect_count if defect_count else None,
        "image_ap": ap,
        "image_f1_max": best_f1,
    }


def compute_margin(good_scores: np.ndarray, defect_scores: np.ndarray) -> float:
    """Like AUROC, but a pair's credit grows with its score gap, so the margin does not saturate when AUROC is 1."""
    good_percentiles = np.quantile(good_scores, np.linspace(0, 1, 101))
    gaps = (defect_scores[:, None] - good_percentiles) / max(float(good_scores.std()), 1e-6)
    return float((0.5 + 0.5 * gaps / (1 + np.abs(gaps))).mean())


@dataclass
class PixelHistogram:
    """Rows by score bin: good pixels, defect pixels, and defect pixels weighted by one over their region's area."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros((3, BIN_COUNT)))

    @classmethod
    def sum(cls, histograms: Iterable[PixelHistogram]) -> Self:
        total = cls()
        for histogram in histograms:
            total.counts += histogram.counts
        return total

    def compute_curves(self) -> np.ndarray | None:
        """Return the false-positive rate, true-positive rate and per-region overlap, by descending threshold."""
        return _accumulate_rates(self.counts)

    def compute_metrics(self) -> Metrics:
        if (curves := self.compute_curves()) is None:
            return {"pixel_auroc": None, "aupro": None}
        fpr, tpr, overlap = curves
        end = int(np.searchsorted(fpr, MAX_FPR))
        last_overlap = np.interp(MAX_FPR, fpr[end - 1 : end + 1], overlap[end - 1 : end + 1])
        aupro = np.trapezoid(np.append(overlap[:end], last_overlap), np.append(fpr[:end], MAX_FPR)) / MAX_FPR
        return {"pixel_auroc": min(1.0, float(np.trapezoid(tpr, fpr))), "aupro": min(1.0, float(aupro))}

    def compute_precision_metrics(self) -> Metrics:
        if not self.counts.any(axis=1).all():
            return {"pixel_ap": None, "pixel_f1_max": None, "pixel_iou_max": None}
        ap, best_f1 = _compute_ap_and_best_f1(self.counts[0], self.counts[1])
        return {"pixel_ap": ap, "pixel_f1_max": best_f1, "pixel_iou_max": best_f1 / (2 - best_f1)}


def compute_pixel_iou(histograms: Iterable[tuple[PixelHistogram, float]]) -> float | None:
    """Return the IoU of the defect pixels and the pixels above the threshold that is paired with each histogram."""
    intersection = false_positives = defect_count = 0.0
    for histogram, threshold in histograms:
        position = (np.arcsinh(threshold) - MIN_BIN_EDGE) * BIN_COUNT / (MAX_BIN_EDGE - MIN_BIN_EDGE)
        good_counts, defect_counts = histogram.counts[:2, max(0, round(position)) :]
        intersection += defect_counts.sum()
        false_positives += good_counts.sum()
        defect_count += histogram.counts[1].sum()
    return float(intersection / (defect_count + false_positives)) if defect_count else None
