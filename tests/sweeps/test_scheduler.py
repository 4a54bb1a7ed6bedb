import pytest

from sweeps.scheduler import Rungs
from sweeps.state import Trial
from tests.sweeps.support import make_plan


@pytest.mark.parametrize(
    ("group", "name", "progress", "objective", "expected"),
    [
        ("a", "002", 0.2, 0.79, False),  # within the tolerance
        ("a", "002", 0.2, 0.77, True),
        ("b", "002", 0.2, 0.1, False),  # the first of its group
        ("a", "002", 0.1, 0.1, False),  # before the first rung
        ("a", "002", 0.67, 0.85, True),  # past the second rung
        ("a", "002", 1.0, 0.1, False),  # finished
        ("a", "001", 0.2, 0.1, False),  # resumed after it passed this rung
    ],
)
def test_asha_stops_only_trials_beyond_the_error_tolerance(group, name, progress, objective, expected):
    earlier_trial = Trial(name="001", settings={}, seeds=(0, 1), curve=[(0.2, 0.8), (0.6, 0.9), (1.0, 0.95)])
    assert Rungs([("a", earlier_trial)]).record_result(group, name, progress, objective) == expected


def test_trials_with_other_mask_ratios_are_never_compared_early():
    plan = make_plan("base: {arch: mst}\nspace: {model.mask_ratio: [0, 0.4], score.sigma: [1, 2]}")
    first, second, third = (
        plan.get_rung_group({"model.mask_ratio": ratio, "score.sigma": sigma}, 1)
        for ratio, sigma in [(0, 1), (0, 2), (0.4, 1)]
    )
    assert first == second != third
