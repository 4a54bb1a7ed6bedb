"""`distill doctor`."""

from typing import Any

import click

from distill.cli.options import add_config_options, get_config_layers
from shards.errors import UserError


@click.command()
@add_config_options
def doctor(**flags: Any) -> None:
    """Check that this node can train a config: devices, collectives, weights, data and step rate."""
    layers = get_config_layers(flags)

    from distill.training.diagnostics import CHECKS
    from distill.training.run_config import resolve_run_config
    from shards.samples import DEMO

    config = resolve_run_config(None, ("", {"data.source": DEMO}), *layers)
    failed_checks = []
    for name, check in CHECKS.items():
        try:
            status, description = "ok", check(config)
        except (UserError, OSError) as error:
            status, description = "FAILED", str(error)
            failed_checks.append(name)
        print(f"{name:<15}{status:<8}{description}", flush=True)
    if failed_checks:
        raise UserError(f"{len(failed_checks)} of {len(CHECKS)} checks failed: {', '.join(failed_checks)}.")


COMMANDS = [doctor]
