import numpy as np
import pytest

from distill import Prediction
from distill.evaluation.audit import GoodImage
from distill.evaluation.calibration import fit_threshold
from distill.inference import drift
from distill.inference.drift import DriftMonitor
from distill.inference.threshold import Calibration
from shards.geometry import Geometry


def calibrate(scores):
    return fit_threshold([GoodImage(str(i), str(i), i, "", score) for i, score in enumerate(scores)], 0.05)


def feed(monitor, calibration, scores, category=None, **fields):
    """Return the warning, or None, for each of `scores`."""
    fields |= {"size": (1, 1), "canvas_map": np.zeros((1, 1)), "geometry": Geometry((1, 1)), "category": category}
    threshold = calibration.get_threshold(category)
    return [monitor.update(Prediction(score, threshold, **fields)) for score in scores.tolist()]


@pytest.mark.parametrize(("shift", "direction"), [(1, "higher"), (-1, "lower")])
def test_shift_warns_until_the_scores_return(shift, direction):
    rng = np.random.default_rng(0)
    calibration = calibrate(rng.normal(size=200))
    monitor = DriftMonitor(calibration.without_paths())
    assert not any(feed(monitor, calibration, rng.normal(size=200)))
    feed(monitor, calibration, rng.normal(shift, size=150))
    assert monitor.warnings[None].startswith(f"drift: the last 100 passed parts score {direction}")
    feed(monitor, calibration, rng.normal(size=150))
    assert not monitor.is_drifting


def test_rejected_parts_and_repeated_frames_do_not_count():
    rng = np.random.default_rng(0)
    calibration = calibrate(rng.normal(size=200))
    monitor = DriftMonitor(calibration)
    feed(monitor, calibration, rng.normal(20, size=100))
    feed(monitor, calibration, rng.normal(-20, size=100), input_faults=("blur",))
    feed(monitor, calibration, np.full(100, -20))
    assert not monitor.is_drifting


def test_categories_drift_separately():
    rng = np.random.default_rng(0)
    calibration = Calibration.combine({name: calibrate(rng.normal(size=50)) for name in ("nut", "bolt")})
    monitor = DriftMonitor(calibration)
    assert "passed parts of nut" in feed(monitor, calibration, rng.normal(-3, size=20), "nut")[-1]
    assert not any(feed(monitor, calibration, rng.normal(size=50), "bolt"))
    assert list(monitor.warnings) == ["nut"]


def test_calibration_without_held_out_scores_disables_the_monitor():
    in_sample = calibrate(np.arange(50.0)).as_in_sample()
    for calibration in (in_sample, Calibration.fit(np.arange(50.0), 0.05)):
        monitor = DriftMonitor(calibration)
        assert not monitor.is_enabled and not any(feed(monitor, calibration, -np.arange(50.0)))


@pytest.mark.slow
def test_one_test_warns_at_its_level_despite_a_small_reference(monkeypatch):
    """The level is raised, so that few trials can measure it. benchmarks/input_checks.py measures the stated rate."""
    monkeypatch.setattr(drift, "SIGNIFICANCE_LEVEL", 0.2)
    rng, warning_count = np.random.default_rng(0), 0
    for _ in range(500):
        calibration = calibrate(rng.gumbel(size=12))
        monitor, scores = DriftMonitor(calibration), rng.gumbel(size=200)
        feed(monitor, calibration, scores[scores <= calibration.threshold][: drift.MIN_WINDOW_SIZE])
        warning_count += monitor.is_drifting
    assert warning_count / 500 == pytest.approx(0.2, abs=0.045)
