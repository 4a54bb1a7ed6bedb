"""The steps that launch/retrain.sh runs as `python -m distill.cli.retrain`. Both take the flags of training."""

from pathlib import Path
from typing import Any

import click

from distill.cli.options import CONTEXT_SETTINGS, PATH, add_config_options, get_config_layers, run_command
from distill.deployment.retrain import get_inherited_rate, promote_run
from distill.runs import Run

RATE_KEY = "score.false_alarm_rate"


def sets_rate(flags: dict[str, Any]) -> bool:
    return any(RATE_KEY in settings for _, settings in get_config_layers(flags))


@click.group(context_settings=CONTEXT_SETTINGS)
def retrain() -> None:
    """The decisions of scheduled retraining."""


@retrain.command("rate")
@click.argument("run", type=PATH)
@add_config_options
def print_rate_flag(run: Path, **flags: Any) -> None:
    """Print the flag that gives RUN the false-alarm rate of `latest`, unless the flags set a rate."""
    if not sets_rate(flags) and (rate := get_inherited_rate(Run(run))):
        print(f"--set={RATE_KEY}={rate}")


@retrain.command("promote")
@click.argument("run", type=PATH)
@add_config_options
def promote(run: Path, **flags: Any) -> None:
    """Point the link `latest` beside RUN at it, unless its model is worse."""
    print(*promote_run(Run(run), inherit_rates=not sets_rate(flags)), sep="\n")


if __name__ == "__main__":
    run_command(retrain, name="python -m distill.cli.retrain")
