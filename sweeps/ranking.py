"""Ranks trials, and tests the winner's lead against the noise between seeds."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from scipy import stats

from sweeps.state import SweepState, Trial

REFERENCE_TRIAL = "001"


@dataclass
class TrialSummary:
    """A search trial, with the final objectives of its own seeds and those of its reruns."""

    trial: Trial
    objectives: list[float]
    has_failed_rerun: bool = False

    @property
    def mean(self) -> float | None:
        return fmean(self.objectives) if self.objectives else self.trial.objective

    @property
    def standard_deviation(self) -> float | None:
        return stdev(self.objectives) if len(self.objectives) > 1 else None

    @property
    def is_reference(self) -> bool:
        return self.trial.name == REFERENCE_TRIAL


def get_top_trials(state: SweepState, count: int) -> list[Trial]:
    """Return the best `count` finished trials, at least one, and the reference trial as a baseline.

    They are compared on the study's `seeds` alone, so that the finalists' reruns do not change the finalists.
    """
    summaries = _summarize_trials(state, seed_limit=state.content["identity"].get("seeds", 1))
    finished = [summary for summary in summaries if summary.trial.status == "finished"]
    finished.sort(key=lambda summary: summary.mean or 0, reverse=True)
    return [summary.trial for index, summary in enumerate(finished) if index < max(1, count) or summary.is_reference]


def rank_trials(state: SweepState) -> list[TrialSummary]:
    """Return the search trials, best first: by progress, then by the number of seeds, then by the mean objective."""
    return sorted(_summarize_trials(state), key=_get_sort_key, reverse=True)


def _summarize_trials(state: SweepState, seed_limit: float = math.inf) -> list[TrialSummary]:
    summaries = {trial.name: TrialSummary(trial, list(trial.by_seed)) for trial in state.search_trials}
    for trial in state.trials.values():
        if trial.rerun_of and trial.seeds[0] < seed_limit:
            summary = summaries[trial.rerun_of]
            summary.objectives += trial.by_seed
            summary.has_failed_rerun |= trial.status == "failed"
    return list(summaries.values())


def _get_sort_key(summary: TrialSummary) -> tuple[float, ...]:
    if summary.mean is None:
        return (0,)
    progress, _ = summary.trial.curve[-1]
    return progress, not summary.has_failed_rerun, len(summary.objectives), summary.mean


def compute_pooled_variance(summaries: list[TrialSummary]) -> tuple[float, int] | None:
    """Return the variance between seeds and its degrees of freedom, or None if no trial has two seeds."""
    samples = [summary.objectives for summary in summaries if len(summary.objectives) > 1]
    degrees_of_freedom = [len(sample) - 1 for sample in samples]
    return (fmean(map(variance, samples), weights=degrees_of_freedom), sum(degrees_of_freedom)) if samples else None


def compute_noise_margin(summaries: list[TrialSummary]) -> float | None:
    """Return the least significant difference of two means at the 5% level, from the pooled variance over seeds."""
    if not (pooled := compute_pooled_variance(summaries)):
        return None
    pooled_variance, degrees_of_freedom = pooled
    seed_count = min(len(summary.objectives) for summary in summaries if len(summary.objectives) > 1)
    return float(stats.t.ppf(0.975, degrees_of_freedom)) * math.sqrt(2 * pooled_variance / seed_count)


def format_summary(summaries: list[TrialSummary]) -> list[str]:
    """Return sentences that name the winner, and compare it with the runner-up and the reference trial."""
    finished = [summary for summary in summaries if summary.trial.status == "finished"]
    if not finished:
        return ["No trial has finished."]
    winner, *others = finished
    title = f"trial {winner.trial.name}" + (", the paper's setting" if winner.is_reference else "")
    settings = ", ".join(f"{key}={value}" for key, value in winner.trial.settings.items())
    defect_kind = "synthetic" if winner.trial.synthetic else "labeled"
    baselines = [summary for index, summary in enumerate(others) if index == 0 or summary.is_reference]
    margin = compute_noise_margin(summaries)
    return [
        f"The winner is {title} ({settings}), "
        f"with an objective of {winner.mean:.4f} on {defect_kind} validation defects.",
        *(_format_lead(winner, baseline, margin) for baseline in baselines),
    ]


def _format_lead(winner: TrialSummary, baseline: TrialSummary, margin: float | None) -> str:
    title = "the paper's setting" if baseline.is_reference else f"the runner-up, trial {baseline.trial.name},"
    lead = (winner.mean or 0) - (baseline.mean or 0)
    if margin is None or len(baseline.objectives) < 2:
        return f"It leads {title} by {lead:.4f}. The noise between seeds was not measured."
    relation = "beyond" if lead > margin else "within"
    return f"It leads {title} by {lead:.4f}, which is {relation} the noise between seeds ({margin:.4f})."
