"""`distill predict` and `distill serve`."""

from pathlib import Path
from typing import Any

import click

from distill.cli.options import PATH
from shards.errors import UserError

POSITIVE_NUMBER = click.FloatRange(0, min_open=True)

add_log_format_option = click.option(
    "--log-format",
    type=click.Choice(["csv", "jsonl"]),
    default="csv",
    help="Write predictions.csv, which is the default, or predictions.jsonl.",
)


@click.command()
@click.argument("model", type=PATH)
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option("--out", "output_directory", type=PATH, help="A new directory, or that of the command to continue.")
@click.option("--overlays", is_flag=True, help="Write heat maps over the images.")
@click.option("--masks", is_flag=True, help="Write black and white defect masks.")
@click.option("--boxes", is_flag=True, help="Write boxes.csv, with each defect's position and area.")
@click.option("--category", help="The images' category in a pooled model. Default: the one that each path names.")
@add_log_format_option
@click.option("--watch", is_flag=True, help="Also score the files that arrive later, until Ctrl-C.")
@click.option(
    "--write-timeout",
    type=POSITIVE_NUMBER,
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="With --watch, how long a video or an unreadable image must be unchanged to count as complete.",
)
def predict(
    model: Path,
    images: tuple[Path, ...],
    output_directory: Path | None,
    watch: bool,
    write_timeout: float,
    **options: Any,
) -> None:
    """Score images, videos and directories with a run or an export."""
    from distill.deployment.predict import predict_files
    from distill.deployment.production.file_scorer import PredictOptions
    from distill.deployment.watch import watch_directories

    if watch:
        watch_directories(model, images, output_directory, PredictOptions(**options), write_timeout)
        return
    verdicts = predict_files(model, images, output_directory, PredictOptions(**options))
    if verdicts["error"]:
        raise UserError(
            f"{verdicts['error']} of {verdicts.total()} images could not be read. Their verdict is 'error'."
        )


@click.command(context_settings={"show_default": True})
@click.argument("model", type=PATH)
@click.option("--host", default="127.0.0.1", help="An address other than loopback requires a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 selects a free port.")
@click.option("--token-file", type=PATH, help="A file with the bearer token. Default: the variable DISTILL_TOKEN.")
@click.option("--out", "output_directory", type=PATH, help="The directory of the log. Default: runs/serve-PORT.")
@add_log_format_option
@click.option("--category", help="In a pooled model, the category of requests without ?category=NAME.")
@click.option("--max-body-mb", type=POSITIVE_NUMBER, default=64, help="A larger request gets status 413.")
@click.option("--max-queue", type=click.IntRange(1), default=64, help="A further pending request gets status 503.")
def serve(model: Path, max_body_mb: float, max_queue: int, **options: Any) -> None:
    """Serve a run or an export over HTTP, and switch to each new version of it."""
    from distill.deployment.production.app import Limits
    from distill.deployment.serve import serve_model

    serve_model(model, limits=Limits(max_body_mb, max_queue), **options)


COMMANDS = [predict, serve]
