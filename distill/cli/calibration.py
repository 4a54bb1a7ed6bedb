"""`distill calibrate`."""

import math
from pathlib import Path

import click

from distill.cli.options import PATH, RATE


@click.command()
@click.argument("run", type=PATH)
@click.argument("photos", type=PATH, nargs=-1)
@click.option("--false-alarm-rate", type=RATE, help="Of good parts. Default: the run's current rate.")
@click.option("--miss-rate", type=RATE, help="Set the threshold from the defects in PHOTOS, for this rate of misses.")
@click.option("--threshold", type=float, help="Set this threshold. Good PHOTOS then only measure its false alarms.")
@click.option("--category", help="The category in a pooled model. Default: the one that each path names.")
def calibrate(
    run: Path,
    photos: tuple[Path, ...],
    false_alarm_rate: float | None,
    miss_rate: float | None,
    threshold: float | None,
    category: str | None,
) -> None:
    """Set a new threshold from good images, from defects or by value, without retraining."""
    targets = {"--false-alarm-rate": false_alarm_rate, "--miss-rate": miss_rate, "--threshold": threshold}
    given = {flag: value for flag, value in targets.items() if value is not None}
    if len(given) > 1:
        raise click.UsageError(f"{' and '.join(given)} each determine the threshold. Give only one.")
    for flag, value in given.items():
        if not math.isfinite(value):
            raise click.UsageError(f"{flag} must be a finite number (got {value}).")
    if not photos and miss_rate:
        raise click.UsageError("--miss-rate needs PHOTOS, with the defects in a directory such as bad/.")
    if not photos and not given:
        raise click.UsageError("Give PHOTOS, --false-alarm-rate or --threshold.")

    from distill.deployment.calibrate import recalibrate
    from distill.runs import Run

    print(*recalibrate(Run(run), photos, false_alarm_rate, category, miss_rate, threshold), sep="\n")


COMMANDS = [calibrate]
