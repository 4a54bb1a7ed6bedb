import numpy as np
import pytest

from distill.evaluation.audit import GoodImage, audit_images
from distill.evaluation.calibration import fit_threshold

DISTRIBUTIONS = {
    "normal": lambda rng, count: rng.normal(5, 1, count),
    "gumbel": lambda rng, count: rng.gumbel(5, 1, count),
    "lognormal": lambda rng, count: 4 * rng.lognormal(0, 0.5, count),
    "student": lambda rng, count: 8 + rng.standard_t(3, count),
}


def make_images(scores, parts=None, category="", contrast=40):
    return [
        GoodImage(f"{category}{index}.png", f"{category}{index}", part, category, float(score), contrast)
        for index, (score, part) in enumerate(zip(scores, range(len(scores)) if parts is None else parts))
    ]


def list_excluded_scores(images):
    return [image.score for image in audit_images(images) if image.exclusion]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("count", [8, 19, 43, 99])
def test_clean_scores_keep_the_stated_rate(distribution, count):
    """A new score exceeds the k-th of `count` with probability 1 - k / (count + 1), which has little variance."""
    rng, actual_rates = np.random.default_rng(0), []
    for _ in range(150):
        images = make_images(DISTRIBUTIONS[distribution](rng, count))
        calibration = fit_threshold(audit_images(images), 0.05)
        actual_rates.append((1 + sum(calibration.is_defect(image.score) for image in images)) / (count + 1))
    assert np.mean(actual_rates) < max(0.05, 1 / (count + 1)) + 0.005


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("count", "outlier_count"), [(19, 1), (19, 6), (40, 3), (200, 10)])
def test_outliers_do_not_set_the_threshold(distribution, count, outlier_count):
    rng, match_count = np.random.default_rng(0), 0
    for _ in range(30):
        scores = DISTRIBUTIONS[distribution](rng, count)
        contaminated = make_images(np.r_[scores, rng.uniform(45, 90, outlier_count)])
        expected = fit_threshold(audit_images(make_images(scores)), 0.05)
        match_count += fit_threshold(audit_images(contaminated), 0.05).threshold == expected.threshold
    assert match_count >= 28


def test_blank_frame_is_excluded_even_if_its_score_is_normal():
    blank = GoodImage("blank.png", "blank", "blank", "", 4.0, contrast=0.5)
    calibration = fit_threshold(audit_images([*make_images([3, 4, 5]), blank]), 0.05)
    assert [(image.name, image.reason) for image in calibration.excluded] == [("blank.png", "blank")]
    assert (calibration.images, calibration.threshold_image) == (3, "2.png")


def test_all_shots_of_a_defective_part_are_excluded():
    scores, parts = [*np.linspace(3, 5, 19), *[30] * 25], [*range(19), *[19] * 25]
    assert list_excluded_scores(make_images(scores, parts)) == [30] * 25


def test_defect_in_a_lot_is_excluded_without_its_lot():
    scores, lots = [*np.linspace(3, 5, 30), *np.linspace(8, 10, 29), 30], [0] * 30 + [1] * 30
    assert list_excluded_scores(make_images(scores, lots)) == [30]


def test_each_category_is_audited_separately():
    nuts = make_images([*np.linspace(3, 5, 40), 30], category="nut")
    bolts = make_images(np.linspace(50, 60, 5), category="bolt", contrast=1)
    assert list_excluded_scores(nuts + bolts) == [30]


def test_nearly_equal_scores_are_not_outliers():
    assert list_excluded_scores(make_images([*[5.0] * 18, 5.5])) == []


def test_good_parts_at_twice_the_median_stay_but_a_defect_does_not():
    scores = [*np.linspace(3.5, 4.5, 30), 7.8, 8.3, 8.6, 8.7]
    assert list_excluded_scores(make_images(scores)) == []
    assert list_excluded_scores(make_images([*scores, 14])) == [14]
