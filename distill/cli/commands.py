"""The `distill` command. Each subcommand imports its own dependencies, so that --help starts quickly."""

import click

from distill.cli import calibration, datasets, doctor, evaluation, exporting, prediction, training, updating
from distill.cli.options import CONTEXT_SETTINGS, run_command

MODULES = (calibration, datasets, doctor, evaluation, exporting, prediction, training, updating)


@click.group(commands=[command for module in MODULES for command in module.COMMANDS], context_settings=CONTEXT_SETTINGS)
@click.version_option(package_name="distill-ad")
def cli() -> None:
    """Find defects in images of manufactured parts, learning from good parts alone."""


def main() -> None:
    run_command(cli, name="distill")
