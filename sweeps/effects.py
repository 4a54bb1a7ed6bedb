"""Tests whether each varied key changed the objective by more than the noise between seeds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from sweeps.axis import Axis, is_numeric
from sweeps.ranking import TrialSummary, compute_pooled_variance
from sweeps.study import Study, shorten_key

SIGNIFICANCE_LEVEL = 0.05
MIN_VARIANCE = 1e-10  # a deterministic model has none


@dataclass
class Effect:
    key: str
    p_value: float | None  # None if the trials cannot separate the key from the others, or from noise

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < SIGNIFICANCE_LEVEL


def estimate_effects(study: Study, summaries: list[TrialSummary]) -> list[Effect]:
    """Return an F-test for each key, in an additive model of the final objectives of all finished trials and seeds."""
    points = [summary.trial.settings for summary in summaries for _ in summary.objectives]
    if not points:
        return []
    objectives = np.concatenate([summary.objectives for summary in summaries])
    columns = {key: _encode_values([point.get(key) for point in points], study.space.get(key)) for key in study.keys}
    full_error, full_rank = _fit_model(list(columns.values()), objectives)
    residual_count = len(objectives) - full_rank
    variance, degrees_of_freedom = compute_pooled_variance(summaries) or (
        full_error / max(1, residual_count),
        residual_count,
    )
    effects = []
    for key in study.keys:
        error, rank = _fit_model([values for other, values in columns.items() if other != key], objectives)
        if rank == full_rank or not degrees_of_freedom:
            effects.append(Effect(key, None))
            continue
        statistic = (error - full_error) / (full_rank - rank) / max(variance, MIN_VARIANCE)
        effects.append(Effect(key, float(stats.f.sf(statistic, full_rank - rank, degrees_of_freedom))))
    return effects


def _encode_values(values: list[Any], axis: Axis | None) -> np.ndarray:
    """Return an indicator column for each listed value, or a linear and a quadratic column for a range."""
    if axis is None or axis.values:
        labels = np.array(values, float) if is_numeric(values) else np.array([str(value) for value in values])
        return (labels[:, None] == np.unique(labels)).astype(float)
    low, high = axis.bounds
    numbers = np.array([low if value is None else value for value in values], float).clip(low, high)
    positions = np.log(numbers / low) / np.log(high / low) if axis.log_uniform else (numbers - low) / (high - low)
    return np.column_stack([positions, positions**2])


def _fit_model(columns: list[np.ndarray], objectives: np.ndarray) -> tuple[float, int]:
    """Return the residual sum of squares and the rank of a least-squares fit with an intercept."""
    design = np.column_stack([np.ones(len(objectives)), *columns])
    coefficients, _, rank, _ = np.linalg.lstsq(design, objectives, rcond=1e-9)
    return float(np.square(design @ coefficients - objectives).sum()), int(rank)


def format_effects(effects: list[Effect]) -> list[str]:
    """Return a sentence for the keys with an effect, one for those without, and one for those that are untested."""
    groups = {
        "{} changed the objective by more than noise.": [effect for effect in effects if effect.is_significant],
        "{} made no difference beyond noise in these trials.": [
            effect for effect in effects if effect.p_value is not None and not effect.is_significant
        ],
        "Too few trials finished to test the effect of {}.": [effect for effect in effects if effect.p_value is None],
    }
    return [
        sentence.format(", ".join(shorten_key(effect.key) for effect in group))
        for sentence, group in groups.items()
        if group
    ]
