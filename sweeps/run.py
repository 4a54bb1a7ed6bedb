"""`python sweeps/run.py STUDY.yaml`, installed as `distill-sweep`. Imports are deferred so that `--help` is fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from distill.cli.options import CONTEXT_SETTINGS, PATH, add_config_options, get_config_layers, run_command

if TYPE_CHECKING:
    from sweeps.plan import Plan


@click.command(context_settings=CONTEXT_SETTINGS)
@click.argument("study_path", metavar="STUDY", type=PATH)
@click.option("--out", "output_directory", type=PATH, help="The sweep's directory. A sweep there resumes or grows.")
@click.option("--address", help="Join this Ray cluster instead of starting one on loopback.")
@click.option("--dry-run", is_flag=True, help="Check the study and list its trials.")
@click.option("--fetch", is_flag=True, help="Only download the weights of every trial.")
@add_config_options
def command(
    study_path: Path, output_directory: Path | None, address: str | None, dry_run: bool, fetch: bool, **flags: Any
) -> None:
    """Run a study: a path, or a shipped one such as lambdas.yaml. The other flags set its base config."""
    from sweeps.study import find_study, read_study

    study_path = find_study(study_path)
    study, layers = read_study(study_path), get_config_layers(flags)

    from sweeps.plan import Plan  # imports torch, so errors in the study come first
    from sweeps.state import read_format_settings

    plan = Plan(study_path.stem, study, [("", read_format_settings(output_directory)), *layers])
    if fetch:
        plan.check()
        plan.fetch_weights()
        print("The weights of every trial are cached.")
    elif dry_run:
        plan.check()
        _print_trials(plan)
    else:
        _run_and_print_results(plan, output_directory, address)


def _print_trials(plan: Plan) -> None:
    from distill.reports.tables import print_table

    study = plan.study
    rows = [["trial", *study.keys]]
    for number, point in enumerate(plan.fixed_points, 1):
        rows.append([f"{number:03d}", *(str(point.get(key, "-")) for key in study.keys)])
    print_table(rows)
    if study.method == "optuna":
        limit = f"{study.minutes:g} minutes" if study.minutes and not study.trials else f"{study.budget} trials"
        print(f"Optuna chooses the rest from the results, for up to {limit} in all.")


def _run_and_print_results(plan: Plan, output_directory: Path | None, address: str | None) -> None:
    from distill.reports.tables import print_metrics, print_table
    from sweeps.calls import list_winner_runs
    from sweeps.driver import run_sweep
    from sweeps.effects import estimate_effects, format_effects
    from sweeps.progress import format_leaderboard
    from sweeps.ranking import format_summary, rank_trials
    from sweeps.results import RESULTS_FILE, TABLE_FILE

    state = run_sweep(plan, output_directory, address)
    summaries = rank_trials(state)
    print_table(format_leaderboard(plan.study.keys, summaries))
    print(*format_summary(summaries), *format_effects(estimate_effects(plan.study, summaries)), sep="\n")
    for dataset_name, run in zip(plan.dataset_names, list_winner_runs(plan, state.directory)):
        print(f"\nThe winner on {dataset_name}, in {run.directory}:")
        print_metrics(run.metrics)
    if plan.study.evaluate == "all":
        print(f"Every trial's metrics: {state.directory / RESULTS_FILE}\nLaTeX table: {state.directory / TABLE_FILE}")
    print(f"Report: {state.directory / 'report.html'}")


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
