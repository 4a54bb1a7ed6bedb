import pytest

from sweeps.ranking import TrialSummary, format_summary
from sweeps.state import Trial


def make_summary(name, mean):
    trial = Trial(name=name, settings={}, seeds=(0, 1), status="finished")
    return TrialSummary(trial, [mean - 0.01, mean, mean + 0.01])


@pytest.mark.parametrize(("lead", "relation"), [(0.01, "within"), (0.1, "beyond")])
def test_summary_compares_the_lead_with_seed_noise(lead, relation):
    _, line = format_summary([make_summary("002", 0.8 + lead), make_summary("001", 0.8)])
    # The margin is t(0.975, 4) * 0.01 * sqrt(2 / 3).
    assert line == f"It leads the paper's setting by {lead:.4f}, which is {relation} the noise between seeds (0.0227)."
