"""The W&B run that holds a finished sweep's leaderboard."""

import uuid

from distill.training.wandb_logger import log_table
from sweeps.calls import label_config
from sweeps.plan import Plan
from sweeps.progress import tabulate_trials
from sweeps.ranking import rank_trials
from sweeps.state import SweepState


def log_leaderboard(plan: Plan, state: SweepState) -> None:
    """The run's id is stored, so that a grown sweep updates its leaderboard."""
    state.update_content(wandb_id=state.content.get("wandb_id") or uuid.uuid4().hex[:12])
    summaries, keys = rank_trials(state), plan.study.keys
    columns, rows = tabulate_trials(keys, summaries)
    winner = summaries[0]
    summary = {"winner": winner.trial.name, "objective": winner.mean, **winner.trial.settings}
    config = label_config(plan, plan.base_config, f"{plan.name} leaderboard", "leaderboard", [])
    log_table(config, state.directory, state.content["wandb_id"], "leaderboard", columns, rows, summary)
