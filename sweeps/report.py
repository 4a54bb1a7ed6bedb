"""Writes the tables and `report.html` of a sweep."""

from distill.reports.html import render_template
from distill.reports.tables import METRIC_TITLES
from distill.settings import dump_yaml
from shards.files import write_csv, write_text
from sweeps.calls import list_winner_runs
from sweeps.charts import draw_charts
from sweeps.effects import estimate_effects, format_effects
from sweeps.plan import Plan
from sweeps.progress import format_leaderboard, tabulate_trials
from sweeps.ranking import format_summary, rank_trials
from sweeps.results import RESULTS_FILE, format_test_table, list_evaluated_runs, write_results_csv
from sweeps.state import SweepState


def write_results(plan: Plan, state: SweepState) -> None:
    summaries = rank_trials(state)
    write_csv(state.directory / "trials.csv", *tabulate_trials(plan.study.keys, summaries))
    evaluated_runs = list_evaluated_runs(plan, state)
    if evaluated_runs:
        write_results_csv(state.directory / RESULTS_FILE, plan.study.keys, evaluated_runs)
    base_config, effects = plan.base_config, estimate_effects(plan.study, summaries)
    winner_runs = zip(plan.dataset_names, list_winner_runs(plan, state.directory))
    settings = {
        "study": plan.study.model_dump(mode="json", exclude_none=True),
        "base": base_config.model_dump(mode="json"),
    }
    page = render_template(
        "sweep.html",
        name=plan.name,
        is_demo=base_config.data.is_demo,
        summary_lines=format_summary(summaries),
        effect_lines=format_effects(effects),
        test_table=format_test_table(plan.study.keys, evaluated_runs),
        leaderboard=format_leaderboard(plan.study.keys, summaries),
        failed_trials=[trial for trial in state.trials.values() if trial.error],
        winners=[(name, run.directory.name, run.metrics["test"]) for name, run in winner_runs if run.is_finished],
        titles=METRIC_TITLES,
        charts=draw_charts(plan, state, [summary for summary in summaries if summary.mean is not None], effects),
        config=dump_yaml(settings),
    )
    write_text(state.directory / "report.html", page)
