"""`distill fetch` and `distill train`."""

from pathlib import Path
from typing import Any

import click

from distill.cli.options import CONTEXT_SETTINGS, PATH, add_config_options, get_config_layers
from shards.samples import DEMO


@click.command()
@add_config_options
def fetch(**flags: Any) -> None:
    """Download a config's pretrained weights, for compute nodes without a network."""
    from distill.config import build_model, resolve_config

    config = resolve_config(("", {"data.source": DEMO}), *get_config_layers(flags))
    build_model(config, pretrained=True)
    print(f"The weights of {config.arch} ({config.preset or 'full size'}) are cached, and they load.")


@click.command(context_settings=CONTEXT_SETTINGS)
@add_config_options
@click.option("--out", "output_directory", type=PATH, help="The run directory. An unfinished run there continues.")
def train(output_directory: Path | None, **flags: Any) -> None:
    """Train a model, set its threshold and score it."""
    layers = get_config_layers(flags)

    from distill import distributed
    from distill.reports.tables import print_metrics
    from distill.runs import Run
    from distill.training.categories import list_requested_categories, train_categories
    from distill.training.run_config import resolve_run_config
    from distill.training.train import train as train_run

    _, flag_settings = layers[-1]

    def train_category(category: str, directory: Path) -> Run:
        category_config = resolve_run_config(directory, *layers, ("", {"data.category": category}))
        return train_run(category_config, directory, requested_keys=flag_settings)

    with distributed.manage_process_group():
        config = resolve_run_config(output_directory, *layers)
        if categories := list_requested_categories(config):
            return train_categories(config, categories, output_directory, train_category)
        run = train_run(config, output_directory, requested_keys=flag_settings)
        if distributed.get_rank() == 0:
            print_metrics(run.metrics)
            print(f"Report: {run.directory / 'report.html'}")


COMMANDS = [fetch, train]
