"""Drift detection: a rank test of the recent scores of passed parts against the scores of the calibration."""

from collections import Counter, defaultdict, deque

import numpy as np

from distill.inference.prediction import Prediction
from distill.inference.threshold import Calibration

WINDOW_SIZE = 100  # passed parts of one category
MIN_WINDOW_SIZE = 20
TEST_INTERVAL = 10  # passed parts between two tests
# The probability of any false warning in RATE_PART_COUNT passed parts is at most FALSE_WARNING_RATE.
FALSE_WARNING_RATE, RATE_PART_COUNT = 0.01, 1000
SIGNIFICANCE_LEVEL = FALSE_WARNING_RATE * TEST_INTERVAL / RATE_PART_COUNT  # Bonferroni correction
MIN_REFERENCE_COUNT = 3  # with fewer scores, no test reaches SIGNIFICANCE_LEVEL
WARNING_PREFIX = "drift: "


class DriftMonitor:
    """Tests each category's stream of predictions. Use one monitor for each calibration, from one thread.

    The test has two samples, so its false-warning rate includes the sampling error of the reference.
    """

    def __init__(self, calibration: Calibration) -> None:
        self.warnings: dict[str | None, str] = {}  # of the categories that are drifting now
        self._references = {
            category: scores
            for category, each in calibration.list_calibrations()
            if len(scores := each.get_passed_scores()) >= MIN_REFERENCE_COUNT
        }
        self._windows: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW_SIZE))
        self._passed_counts: Counter[str | None] = Counter()

    @property
    def is_enabled(self) -> bool:
        """False if the calibration has no reference scores, as in formats 1 and 2."""
        return bool(self._references)

    @property
    def is_drifting(self) -> bool:
        return bool(self.warnings)

    def update(self, prediction: Prediction) -> str | None:
        """Add `prediction`. Return a warning if it passed and its category is drifting."""
        category = prediction.category
        if prediction.verdict != "good" or category not in self._references:
            return None
        window = self._windows[category]
        if prediction.score not in window:  # a repeated frame is not an independent observation
            window.append(prediction.score)
            self._passed_counts[category] += 1
            if len(window) >= MIN_WINDOW_SIZE and self._passed_counts[category] % TEST_INTERVAL == 0:
                self._test_window(category)
        return self.warnings.get(category)

    def describe(self) -> str:
        if not self.is_enabled:
            return (
                "Drift is not monitored: the calibration has too few reference scores. `distill calibrate` adds them."
            )
        return (
            f"Drift is monitored, with at most a {FALSE_WARNING_RATE:.0%} chance of a false warning "
            f"in {RATE_PART_COUNT:,} passed parts."
        )

    def _test_window(self, category: str | None) -> None:
        from scipy.stats import mannwhitneyu  # a slow import, which a short `predict` does not need

        window, reference = self._windows[category], self._references[category]
        result = mannwhitneyu(window, reference)
        if result.pvalue > SIGNIFICANCE_LEVEL:
            self.warnings.pop(category, None)
            return
        direction = "higher" if result.statistic > len(window) * len(reference) / 2 else "lower"
        self.warnings[category] = (
            f"{WARNING_PREFIX}the last {len(window)} passed parts{f' of {category}' if category else ''} score "
            f"{direction} than at calibration (median {np.median(window):.3f}, was {np.median(reference):.3f})."
        )
