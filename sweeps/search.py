"""Proposes the next point: first the plan's fixed points, then Optuna's suggestions."""

import itertools
from collections.abc import Iterator

from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from distill.settings import Settings
from sweeps.plan import Plan, create_optuna_study
from sweeps.ranking import get_top_trials
from sweeps.state import SweepState, Trial
from sweeps.study import Study

STARTUP_TRIALS = 3  # TPE samples at random until this many trials have ended
TPE_CANDIDATES = 10
RANDOM_CANDIDATES = 200


def iterate_points(plan: Plan, state: SweepState) -> Iterator[Settings]:
    """Yield points that no trial has, until the budget or the space is exhausted. The caller adds a trial for each."""
    used_keys = {plan.get_point_key(trial.settings) for trial in state.search_trials}
    fixed_points = iter(plan.fixed_points)
    while len(state.search_trials) < plan.study.budget:
        suggestions = _iterate_candidates(plan, state) if plan.study.method == "optuna" else ()
        candidates = itertools.chain(fixed_points, suggestions)
        point = next((point for point in candidates if plan.get_point_key(point) not in used_keys), None)
        if point is None:
            return
        used_keys.add(plan.get_point_key(point))
        yield point


def _iterate_candidates(plan: Plan, state: SweepState) -> Iterator[Settings]:
    """Yield points in order of preference. Optuna's study is rebuilt from `state`, so resuming loses no history."""
    trials, space = state.search_trials, plan.study.space
    tpe_study = create_optuna_study(TPESampler(n_startup_trials=STARTUP_TRIALS, seed=len(trials)))
    history = [optuna_trial for trial in trials if (optuna_trial := _convert_trial(plan.study, trial))]
    tpe_study.add_trials(history)
    suggestions = [plan.sample_point(tpe_study) for _ in range(TPE_CANDIDATES)]

    # In a discrete space the optimum tends to be near the best trial, and TPE seldom suggests its neighbors.
    top_trials = get_top_trials(state, 1)
    if top_trials and len(history) >= STARTUP_TRIALS and all(axis.values for axis in space.values()):
        keys, offset = list(space), len(trials) % len(space)
        rotated_keys = keys[offset:] + keys[:offset]
        yield from (top_trials[0].settings | {key: point[key]} for point in suggestions for key in rotated_keys)
    yield from suggestions
    random_study = create_optuna_study(RandomSampler(seed=len(trials)))
    yield from (plan.sample_point(random_study) for _ in range(RANDOM_CANDIDATES))


def _convert_trial(study: Study, trial: Trial) -> FrozenTrial | None:
    """Return `trial` for Optuna, or None if it has not ended or lies outside the space."""
    parameters = {key: axis.encode(trial.settings.get(key)) for key, axis in study.space.items()}
    if not trial.has_ended or None in parameters.values():
        return None
    is_finished = trial.status == "finished"  # a stopped or failed trial has no final objective
    return create_trial(
        state=TrialState.COMPLETE if is_finished else TrialState.PRUNED,
        value=trial.objective if is_finished else None,
        params=parameters,
        distributions=study.distributions,
        intermediate_values={round(100 * progress): objective for progress, objective in trial.curve},
    )
