import itertools

import numpy as np

from sweeps.effects import estimate_effects, format_effects
from sweeps.ranking import TrialSummary
from sweeps.state import Trial
from sweeps.study import read_study
from tests.sweeps.support import write_study


def describe_effects(points, seed_count):
    """The objective peaks at an lr of 0.1, and does not depend on the mask ratio."""
    study = read_study(write_study("space: {optim.lr: {log_uniform: [0.01, 1]}, model.mask_ratio: [0, 0.4]}"))
    rng, summaries = np.random.default_rng(0), []
    for rate, ratio in points:
        trial = Trial(name="001", settings={"optim.lr": rate, "model.mask_ratio": ratio}, seeds=(0, seed_count))
        objectives = 0.9 - 0.1 * (np.log10(rate) + 1) ** 2 + rng.normal(0, 0.01, seed_count)
        summaries.append(TrialSummary(trial, objectives.tolist()))
    return format_effects(estimate_effects(study, summaries))


def test_key_without_an_effect_is_named():
    assert describe_effects(itertools.product((0.01, 0.1, 1), (0, 0.4)), seed_count=3) == [
        "optim.lr changed the objective by more than noise.",
        "mask_ratio made no difference beyond noise in these trials.",
    ]


def test_keys_that_changed_together_are_not_judged():
    lines = describe_effects([(0.01, 0), (0.1, 0.4), (0.01, 0.0)], seed_count=3)
    assert lines == ["Too few trials finished to test the effect of optim.lr, mask_ratio."]
