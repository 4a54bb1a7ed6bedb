"""The config flags and the error handling that all commands share. Imports nothing slow."""

import codecs
import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from distill.signals import EXIT_RESUMABLE, StoppedError
from shards.errors import UserError

if TYPE_CHECKING:
    from distill.settings import Settings

PATH = click.Path(path_type=Path)
RATE = click.FloatRange(0, 1, min_open=True, max_open=True)
CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}

# flag: (config key, help, arguments of click.option)
FLAGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "arch": ("arch", "A built-in or plug-in model. An unknown name lists them.", {"metavar": "NAME"}),
    "data": (
        "data.source",
        "A dataset directory, a CSV manifest, a pack, WebDataset shards (a directory, pattern or URL), or `demo`.",
        {"metavar": "PATH"},
    ),
    "category": (
        "data.category",
        "One category of the data, `all` for a run of each, or `pooled`.",
        {"metavar": "NAME"},
    ),
    "ignore": ("data.ignore", "A mask whose white pixels never count.", {"metavar": "MASK.png"}),
    "init": ("init", "Start from the weights of this run.", {"metavar": "RUN"}),
    "preset": ("preset", "The published protocol, or a size for CPUs.", {"type": click.Choice(["paper", "small"])}),
    "steps": ("train.steps", "Length of the run in steps.", {"type": int}),
    "epochs": ("train.epochs", "Length of the run in epochs.", {"type": int}),
    "batch-size": ("train.batch_size", "Total over all processes.", {"type": int}),
    "image-size": ("image.size", "Input size of the network.", {"type": int, "nargs": 2, "metavar": "H W"}),
    "seed": ("seed", "Seed of the weights, batch order and masking, but not of the split.", {"type": int}),
    "checkpoint-every": ("train.checkpoint_every", "Default: every 5 minutes.", {"type": int, "metavar": "STEPS"}),
    "wandb": ("wandb.mode", "Default: offline.", {"type": click.Choice(["online", "offline", "off"])}),
    "wandb-project": ("wandb.project", "W&B project.", {"metavar": "NAME"}),
    "wandb-entity": ("wandb.entity", "W&B user or team.", {"metavar": "NAME"}),
}

_ASCII_EQUIVALENTS = {"±": "+-", "×": "x", "…": "..."}
_OUT_OF_MEMORY = "out of memory. Lower --batch-size or --image-size, or raise train.accumulate."
# Libraries raise a plain RuntimeError for these. Part of its text: the message to print.
_RUNTIME_ERRORS = {
    "out of memory": _OUT_OF_MEMORY,
    "can't allocate memory": _OUT_OF_MEMORY,
    "Could not determine home directory": "there is no home directory. Set HOME to a writable directory.",
}


def add_config_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any config key.")(command)
    command = click.option("--config", "config_file", type=PATH, help="A YAML file of settings.")(command)
    for flag, (_, help_text, arguments) in reversed(FLAGS.items()):
        command = click.option(f"--{flag}", help=help_text, **arguments)(command)
    return command


def get_config_layers(flags: dict[str, Any]) -> list[tuple[str, Settings]]:
    """Convert the values of `add_config_options` to the layers of `resolve_config`: the file, then the flags."""
    from distill.settings import flatten_settings, parse_assignment, read_yaml

    config_file = flags["config_file"]
    file_settings = flatten_settings(read_yaml(config_file)) if config_file else {}
    values = {key: flags[flag.replace("-", "_")] for flag, (key, _, _) in FLAGS.items()}
    flag_settings = {key: value for key, value in values.items() if value is not None}
    for assignment in flags["assignments"]:
        flag_settings |= parse_assignment(assignment)
    return [(f"{config_file}: ", file_settings), ("", flag_settings)]


def run_command(command: click.Command, arguments: list[str] | None = None, name: str | None = None) -> NoReturn:
    """Run `command` and exit. An error that the user can fix is reported without a traceback."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections are a tenth of the time to import torch
    _configure_output()
    try:
        sys.exit(command.main(arguments, name, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _exit_with_message(f"Error: {error.format_message()}", 2)
    except click.Abort:
        _exit_with_message("Interrupted.", 130)
    except StoppedError as error:
        _exit_with_message(str(error), EXIT_RESUMABLE)
    except UserError as error:
        _exit_with_message(f"Error: {error}", 1)
    except OSError as error:
        description = f"{error.filename}: {error.strerror}." if error.filename else error
        _exit_with_message(f"Error: {description}", 1)
    except RuntimeError as error:
        for text, message in _RUNTIME_ERRORS.items():
            if text in str(error):
                _exit_with_message(f"Error: {message}", 1)
        raise


def _configure_output() -> None:
    """Make any text printable in any encoding, and hide library notices that need no action."""
    codecs.register_error("distill_ascii", _replace_with_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="distill_ascii")
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # reports building its font cache, and where


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    escaped = character.encode("ascii", "backslashreplace").decode()
    return _ASCII_EQUIVALENTS.get(character, escaped), error.start + 1


def _exit_with_message(message: str, status: int) -> NoReturn:
    # Every rank prints: only one may know the cause, and the launcher kills the others when the first exits.
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    prefix = f"[rank {os.environ.get('RANK')}] " if is_distributed else ""
    print(prefix + message, file=sys.stderr, flush=True)
    sys.exit(status)
