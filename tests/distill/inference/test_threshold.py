import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill import UserError
from distill.evaluation.audit import GoodImage
from distill.evaluation.calibration import fit_calibration
from distill.inference.threshold import Calibration


def make_good_images(category, scores):
    return [
        GoodImage(f"{category}/secret-{index}.png", f"digest-{category}{index}", (category, index), category, score)
        for index, score in enumerate(scores)
    ]


@given(st.integers(1, 200), st.floats(0.005, 0.5))
def test_threshold_gives_the_stated_rate(count, rate):
    """Each of count + 1 exchangeable scores is equally likely to be the new one."""
    scores = list(range(count + 1))
    calibrations = [Calibration.fit(scores[:index] + scores[index + 1 :], rate) for index in scores]
    actual_rate = np.mean([calibration.is_defect(score) for score, calibration in zip(scores, calibrations)])
    assert actual_rate == pytest.approx(calibrations[0].supported_rate)
    assert calibrations[0].has_too_few_parts == (1 / (count + 1) > rate + 1e-9)
    assert rate < actual_rate + 1 / (count + 1) + 1e-9


def test_repeated_shots_of_a_part_count_once():
    scores = np.random.default_rng(0).normal(size=30)
    parts = np.r_[np.arange(30), np.full(100, scores.argmin())]
    expected, actual = Calibration.fit(scores, 0.1), Calibration.fit(scores[parts], 0.1, parts.tolist())
    assert actual.threshold == expected.threshold
    assert actual.rate_interval == pytest.approx(expected.rate_interval)
    assert "130 good images of 30 parts" in actual.describe()


@pytest.mark.parametrize(("part_count", "expected_rate"), [(7, 0.125), (39, 0.05)])
def test_stated_rate_and_interval_hold_for_new_parts(part_count, expected_rate):
    rng, parts = np.random.default_rng(0), np.repeat(np.arange(part_count), 7)
    new_scores = rng.normal(size=20_000) + rng.normal(0, 0.05, 20_000)
    calibrations = [
        Calibration.fit(rng.normal(size=part_count)[parts] + rng.normal(0, 0.05, len(parts)), 0.05, parts.tolist())
        for _ in range(400)
    ]
    actual_rates = np.array([calibration.is_defect(new_scores).mean() for calibration in calibrations])
    low, high = calibrations[0].rate_interval
    assert calibrations[0].supported_rate == pytest.approx(expected_rate)
    assert 0.75 * expected_rate < actual_rates.mean() < 1.05 * expected_rate
    assert np.mean((low <= actual_rates) & (actual_rates <= high)) == pytest.approx(0.95, abs=0.04)


def test_id_of_a_format_1_calibration_is_unchanged():
    stored = '{"threshold":3.5,"requested_rate":0.05,"supported_rate":0.05,"images":19,"repeats":null}'
    assert Calibration.model_validate_json(stored).id == hashlib.sha256(stored.encode()).hexdigest()[:8]


def test_pooled_calibration_has_a_threshold_for_each_category():
    images = make_good_images("nut", range(1, 20)) + make_good_images("bolt", range(101, 120))
    calibration = fit_calibration(images, 0.05, {"nut", "bolt", "pin"})
    thresholds = [calibration.get_threshold(category) for category in ("nut", "bolt", "pin")]
    assert thresholds == pytest.approx([19, 119, 119], rel=2e-4)
    assert calibration.is_defect(50, "nut") and not calibration.is_defect(50, "bolt")
    assert "This category has none" in calibration.describe().splitlines()[-1]
    for category in (None, "screw"):
        with pytest.raises(UserError, match="bolt, nut, pin"):
            calibration.get_threshold(category)
    assert calibration.replace_thresholds({"nut": Calibration.fit(range(19), 0.05)}).id != calibration.id


def test_without_paths_keeps_the_id_and_drops_names_and_digests():
    outlier = GoodImage("secret.png", "digest-outlier", "part", "nut", 99, exclusion="outlier")
    images = [*make_good_images("nut", range(19)), *make_good_images("bolt", range(19)), outlier]
    calibration = fit_calibration(images, 0.05, {"nut", "bolt"}).model_copy(update={"files": {"secret.png": "digest-"}})
    content = calibration.without_paths().model_dump_json()
    assert "secret" not in content and "digest-" not in content
    assert Calibration.model_validate_json(content).id == calibration.id


def test_summary_of_every_origin_keeps_its_description():
    fitted = Calibration.fit([1, 2, 3, 4], 0.2, reference_scores=[1, 2, 3, 4])
    by_origin = {
        "false-alarm rate of 20.0%": fitted,
        "4 training images": fitted.as_in_sample(),
        "rejects 4 of 4 good parts": fitted.with_manual_threshold(0),
        "rate is unknown": Calibration.fit([1, 2], 0.2).with_manual_threshold(5),
        "2.500 from 3 defective images": fitted.with_miss_rate(Calibration.fit([-2.5, -8, -9], 0.25)),
    }
    for expected_text, calibration in [*by_origin.items(), ("by category", Calibration.combine(by_origin))]:
        summary = json.loads(json.dumps(calibration.summarize(), allow_nan=False))
        description = Calibration.model_validate(summary).describe()
        assert expected_text in description and description == calibration.describe()
