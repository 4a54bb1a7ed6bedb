"""95% confidence intervals, with all images of one part or lot as one observation."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, stdtrit

from distill.evaluation.metrics import Metrics, PixelHistogram, compute_image_metrics
from distill.inference.threshold import INTERVAL_QUANTILES

JACKKNIFE_BLOCK_COUNT = 16
RESAMPLE_COUNT = 1000

type Intervals = dict[str, list[float]]


def get_jackknife_block(part: str) -> int:
    return zlib.crc32(part.encode(errors="backslashreplace")) % JACKKNIFE_BLOCK_COUNT


def compute_rate_interval(rate: float, part_count: float) -> list[float]:
    """Return the Clopper-Pearson interval of `rate`, observed on `part_count` parts."""
    error_count, correct_count = rate * part_count, (1 - rate) * part_count
    low = betaincinv(error_count, correct_count + 1, INTERVAL_QUANTILES[0]) if rate > 0 else 0
    high = betaincinv(error_count + 1, correct_count, INTERVAL_QUANTILES[1]) if rate < 1 else 1
    return [float(low), float(high)]


def compute_image_intervals(
    scores: np.ndarray, is_good: np.ndarray, is_rejected: np.ndarray, parts: Sequence[str]
) -> Intervals:
    """Return exact intervals for the two error rates, and bootstrap intervals for the other image metrics."""
    if not parts:
        return {}
    part_ids = np.unique(parts, return_inverse=True)[1]
    intervals = _bootstrap_image_metrics(scores, is_good, is_rejected, part_ids)
    metrics = compute_image_metrics(scores, is_good, is_rejected)
    for name, is_counted in (("false_alarm_rate", is_good), ("miss_rate", ~is_good)):
        if (rate := metrics[name]) is not None:
            intervals[name] = compute_rate_interval(rate, count_effective_parts(part_ids[is_counted]))
    return intervals


def count_effective_parts(part_ids: np.ndarray) -> float:
    """Return Kish's effective sample size: the number of parts, or less if their image counts differ."""
    image_counts = np.unique(part_ids, return_counts=True)[1]
    return float(image_counts.sum() ** 2 / np.square(image_counts).sum())


def _bootstrap_image_metrics(
    scores: np.ndarray, is_good: np.ndarray, is_rejected: np.ndarray, part_ids: np.ndarray
) -> Intervals:
    rng, part_count = np.random.default_rng(0), part_ids.max() + 1
    samples = defaultdict(list)
    for _ in range(RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(part_count, size=part_count), minlength=part_count)
        indices = np.repeat(np.arange(len(scores)), draw_counts[part_ids])
        for name, value in compute_image_metrics(scores[indices], is_good[indices], is_rejected[indices]).items():
            if value is not None:
                samples[name].append(value)
    return {name: np.quantile(values, INTERVAL_QUANTILES).tolist() for name, values in samples.items()}


def _compute_pixel_metrics(blocks: list[PixelHistogram]) -> Metrics:
    histogram = PixelHistogram.sum(blocks)
    return histogram.compute_metrics() | histogram.compute_precision_metrics()


def compute_pixel_intervals(blocks: list[PixelHistogram]) -> Intervals:
    """Return delete-a-block jackknife intervals."""
    if len(blocks) < 2:
        return {}
    replicates = [_compute_pixel_metrics(blocks[:index] + blocks[index + 1 :]) for index in range(len(blocks))]
    degrees_of_freedom = len(blocks) - 1
    intervals = {}
    for name, value in _compute_pixel_metrics(blocks).items():
        values = [replicate[name] for replicate in replicates]
        if value is not None and None not in values:
            standard_error = np.sqrt(degrees_of_freedom * np.var(np.array(values)))
            half_width = float(stdtrit(degrees_of_freedom, INTERVAL_QUANTILES[1]) * standard_error)
            intervals[name] = [max(0.0, value - half_width), min(1.0, value + half_width)]
    return intervals
