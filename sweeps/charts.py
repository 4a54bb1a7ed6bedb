"""The charts of a sweep's report."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.ensemble import RandomForestRegressor

from distill.inference.scorer import count_model_cost
from distill.reports.html import BLUE, GRAY, RED, Charts
from distill.runs import read_json_lines
from sweeps.axis import is_numeric
from sweeps.calls import list_trial_runs
from sweeps.configs import get_backbone_settings
from sweeps.effects import Effect
from sweeps.plan import Plan
from sweeps.ranking import TrialSummary
from sweeps.state import SweepState
from sweeps.study import shorten_key

MIN_TRIALS_FOR_IMPORTANCE = 6


def draw_charts(plan: Plan, state: SweepState, summaries: list[TrialSummary], effects: list[Effect]) -> Charts:
    """`summaries` are the trials that have an objective, best first."""
    charts, keys = Charts(), plan.study.keys
    if not summaries:
        return charts
    _draw_learning_curves(charts, plan, state, summaries)
    for key in keys:
        is_logarithmic = key in plan.study.space and plan.study.space[key].log_uniform is not None
        _draw_objective_by_key(charts, key, is_logarithmic, summaries)
    has_effect = any(effect.is_significant for effect in effects)  # importances sum to 1 even on noise
    if has_effect and len(keys) > 1 and len(summaries) >= MIN_TRIALS_FOR_IMPORTANCE:
        _draw_importance(charts, keys, summaries)
    if {"image.size", *get_backbone_settings(plan.base_config)}.intersection(keys):
        _draw_cost(charts, plan, summaries)
    return charts


def _draw_learning_curves(charts: Charts, plan: Plan, state: SweepState, summaries: list[TrialSummary]) -> None:
    """Draw a chart for each dataset, with a curve for each training: every trial and seed."""
    curves = defaultdict(list)
    for trial in state.trials.values():
        for dataset_name, _, run in list_trial_runs(plan, state, trial):
            if rows := read_json_lines(run.validation_file):
                curves[dataset_name, trial.rerun_of or trial.name].append(rows)
    for dataset_name in plan.dataset_names:
        if all(
            row["step"] == 0 for each in summaries for rows in curves[dataset_name, each.trial.name] for row in rows
        ):
            continue  # no gradient steps
        with charts.draw(f"Learning curves on {dataset_name}", "step", "objective") as axes:
            for summary in reversed(summaries):  # the winner is drawn on top
                color, label = _get_style(summary, summaries)
                style: dict[str, Any] = {"color": color, "markersize": 3, "linewidth": 1.5 if label else 0.7}
                for index, rows in enumerate(curves[dataset_name, summary.trial.name]):
                    steps, objectives = [row["step"] for row in rows], [row["objective"] for row in rows]
                    axes.plot(steps, objectives, "o-", label=None if index else label, **style)
            axes.set_xlim(left=0)


def _draw_objective_by_key(charts: Charts, key: str, is_logarithmic: bool, summaries: list[TrialSummary]) -> None:
    values = [summary.trial.settings.get(key) for summary in summaries]
    with charts.draw(f"Objective against {shorten_key(key)}", shorten_key(key), "objective") as axes:
        _plot_objectives(axes, values if is_numeric(values) else _format_labels(values), summaries)
        if is_logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")


def _draw_importance(charts: Charts, keys: list[str], summaries: list[TrialSummary]) -> None:
    """Fit a random forest at the greatest progress that every trial reached, so that early stops do not bias it."""
    trials = [summary.trial for summary in summaries]
    progress = min(trial.curve[-1][0] for trial in trials)
    objectives = [min(trial.curve, key=lambda point: abs(point[0] - progress))[1] for trial in trials]
    features = np.column_stack([_encode_ordinal([trial.settings.get(key) for trial in trials]) for key in keys])
    forest = RandomForestRegressor(random_state=0).fit(features, objectives)
    title = f"Importance of each setting, {progress:.0%} into the trials"
    with charts.draw(title, "fraction of the variance", "") as axes:
        axes.barh([shorten_key(key) for key in keys], forest.feature_importances_, color=BLUE)


def _draw_cost(charts: Charts, plan: Plan, summaries: list[TrialSummary]) -> None:
    gigaflops = [count_model_cost(plan.make_config(summary.trial.settings))[1] / 1e9 for summary in summaries]
    with charts.draw("Objective against cost", "GFLOPs to score one input", "objective") as axes:
        _plot_objectives(axes, gigaflops, summaries)
        for cost, summary in zip(gigaflops, summaries):
            axes.annotate(summary.trial.name, (cost, summary.mean or 0), (5, 3), textcoords="offset points", size=8)


def _plot_objectives(axes: Axes, positions: list[Any], summaries: list[TrialSummary]) -> None:
    for position, summary in reversed(list(zip(positions, summaries))):
        color, label = _get_style(summary, summaries)
        face_color = color if summary.trial.status == "finished" else "white"
        error = summary.standard_deviation
        axes.errorbar([position], [summary.mean], error, fmt="o", color=color, markerfacecolor=face_color, label=label)
    axes.margins(x=0.12)


def _get_style(summary: TrialSummary, summaries: list[TrialSummary]) -> tuple[str, str | None]:
    """Return a color and a legend label."""
    if summary is summaries[0]:
        return RED, "winner"
    return (BLUE, "paper") if summary.is_reference else (GRAY, None)


def _format_labels(values: list[Any]) -> list[str]:
    """Omit the owner, patch size and tag from the names of backbones, unless two names would become equal."""
    labels = [str(value) for value in values]
    short_labels = [re.sub(r"^.*/|(_patch\d|\.[a-z]).*", "", label) for label in labels]
    return short_labels if len(set(short_labels)) == len(set(labels)) else labels


def _encode_ordinal(values: list[Any]) -> np.ndarray:
    sortable_values = values if is_numeric(values) else [str(value) for value in values]
    return np.unique(sortable_values, return_inverse=True)[1]
