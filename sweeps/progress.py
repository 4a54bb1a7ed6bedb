"""The leaderboard, and the progress of a sweep: a live table on a terminal, or a line for each ended trial."""

from typing import Any

from rich.live import Live

from distill.reports.tables import make_table
from sweeps.plan import Plan
from sweeps.ranking import TrialSummary, rank_trials
from sweeps.state import SweepState, Trial
from sweeps.study import format_cell, shorten_key

LIVE_ROW_COUNT = 20


def format_leaderboard(keys: list[str], summaries: list[TrialSummary]) -> list[list[str]]:
    """Return a header and one row for each of `summaries`, with a column for each of the varied `keys`."""
    rows = [["trial", "status", "steps", "objective", "seeds", *map(shorten_key, keys)]]
    for summary in summaries:
        trial = summary.trial
        name = f"{trial.name} (paper)" if summary.is_reference else trial.name
        objective = "-" if summary.mean is None else f"{summary.mean:.4f}"
        if summary.standard_deviation is not None:
            objective += f" ± {summary.standard_deviation:.4f}"
        seed_count = str(len(summary.objectives) or "-")
        values = [str(trial.settings.get(key, "-")) for key in keys]
        rows.append([name, trial.status, str(trial.steps), objective, seed_count, *values])
    return rows


def tabulate_trials(keys: list[str], summaries: list[TrialSummary]) -> tuple[list[str], list[list[Any]]]:
    """Return the columns and the rows of trials.csv."""
    columns = ["trial", "status", "steps", "objective", *keys, "objective_std", "seeds", "seconds", "node", "error"]
    rows = []
    for summary in summaries:
        trial = summary.trial
        values = [format_cell(trial.settings.get(key)) for key in keys]
        details = [summary.standard_deviation, len(summary.objectives), round(trial.seconds, 1), trial.node]
        rows.append([trial.name, trial.status, trial.steps, summary.mean, *values, *details, trial.error])
    return columns, rows


class ProgressDisplay:
    def __init__(self, plan: Plan, state: SweepState) -> None:
        self.plan, self.state = plan, state
        self.live = Live(transient=True, auto_refresh=False)

    def show_trial(self, trial: Trial) -> None:
        if self.live.console.is_terminal:
            summaries = [
                summary
                for index, summary in enumerate(rank_trials(self.state))
                if index < LIVE_ROW_COUNT or summary.trial.status == "running"
            ]
            self.live.update(make_table(format_leaderboard(self.plan.study.keys, summaries)), refresh=True)
        elif trial.has_ended:
            result = trial.error or f"objective {trial.objective:.4f}"
            print(f"trial {trial.name} {trial.status} after {trial.steps} steps on {trial.node}: {result}", flush=True)
