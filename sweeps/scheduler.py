"""Early stopping by asynchronous successive halving (ASHA)."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sweeps.state import Trial
from sweeps.study import RUNGS

CUTOFF_PERCENTILE = 100 * (1 - 1 / 3)  # the best third continues
# Early objectives are noisy, so a trial's error (1 - objective) may exceed the cutoff's by this fraction.
ERROR_TOLERANCE = 0.1


class Rungs:
    """The objectives that trials had at each rung."""

    def __init__(self, earlier_trials: Iterable[tuple[str, Trial]]) -> None:
        """`earlier_trials` holds the rung group of each trial that a resumed sweep has, and the trial."""
        self.objectives: dict[tuple[str, float], dict[str, float]] = defaultdict(dict)  # by group and rung, and name
        for group, trial in earlier_trials:
            for progress, objective in trial.curve:
                self.record_result(group, trial.name, progress, objective)

    def record_result(self, group: str, trial_name: str, progress: float, objective: float) -> bool:
        """Record a trial's first result at a rung, and return whether it is below the cutoff of the earlier trials."""
        rung = max((rung for rung in RUNGS if rung <= progress), default=None)
        if rung is None or progress == 1 or trial_name in self.objectives[group, rung]:
            return False
        earlier_objectives = list(self.objectives[group, rung].values())
        self.objectives[group, rung][trial_name] = objective
        if not earlier_objectives:
            return False
        cutoff = float(np.nanpercentile(earlier_objectives, CUTOFF_PERCENTILE))
        return objective < cutoff - ERROR_TOLERANCE * (1 - cutoff)
