"""`distill eval` and `distill compare`."""

from pathlib import Path

import click

from distill.cli.options import PATH


@click.command("eval")
@click.argument("run", type=PATH)
@click.option("--data", help="Other data to score. Default: the run's own.")
@click.option("--category", help="One category of that data, or `pooled`.")
@click.option("--out", "output_directory", type=PATH, help="Directory for the results. Default: RUN/eval-NNN.")
@click.option(
    "--set", "assignments", multiple=True, metavar="score.KEY=VALUE", help="Other scoring. Refits the threshold."
)
def evaluate(
    run: Path, data: str | None, category: str | None, output_directory: Path | None, assignments: tuple[str, ...]
) -> None:
    """Score a saved run again, with its own threshold."""
    from distill.runs import Run
    from distill.settings import parse_assignment

    Run(run).require_model()
    overrides = {key: value for assignment in assignments for key, value in parse_assignment(assignment).items()}

    from distill import distributed
    from distill.deployment.evaluate import evaluate_run
    from distill.reports.tables import print_metrics

    with distributed.manage_process_group():
        metrics, directory = evaluate_run(Run(run), data, category, output_directory, overrides)
        if distributed.get_rank() == 0:
            print_metrics(metrics)
            print(f"Report: {directory / 'report.html'}")


@click.command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
@click.option(
    "--metric", "metrics", multiple=True, help="Default: image_auroc, pixel_auroc, aupro, parameters and latency_ms."
)
@click.option("--name", "names", multiple=True, help="The model's name, once for each path. Default: what differs.")
@click.option("--format", "output_format", type=click.Choice(["text", "markdown", "csv", "latex"]), default="text")
@click.option("--out", "output_directory", type=PATH, help="Also write LaTeX, ROC and PRO curves, and heat maps there.")
def compare(
    runs: tuple[Path, ...],
    metrics: tuple[str, ...],
    names: tuple[str, ...],
    output_format: str,
    output_directory: Path | None,
) -> None:
    """Tabulate runs, sweeps, trials and `eval` directories: mean ± standard deviation over seeds."""
    from distill.deployment.comparison import write_comparison
    from distill.reports.compare import Comparison
    from shards.files import check_output_directory

    check_output_directory(output_directory, "compare")
    comparison = Comparison.read(runs, metrics, names)
    if output_directory:
        comparison.notes += write_comparison(comparison, output_directory)
        comparison.notes.append(f"Table and figures: {output_directory}")
    comparison.print(output_format)


COMMANDS = [evaluate, compare]
