"""`distill update`."""

from pathlib import Path

import click

from distill.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.argument("photos", type=PATH)
@click.option("--out", "output_directory", type=PATH, required=True, help="A new directory for the updated run.")
@click.option("--category", help="The photos' category in a pooled model. Default: the one that each path names.")
def update(run: Path, photos: Path, output_directory: Path, category: str | None) -> None:
    """Learn from false alarms in PHOTOS/good and missed defects in PHOTOS/bad, or from a manifest."""
    from distill.runs import Run

    Run(run).require_model()

    from distill.deployment.update import update_run

    print(*update_run(Run(run), photos, output_directory, category), sep="\n")


COMMANDS = [update]
