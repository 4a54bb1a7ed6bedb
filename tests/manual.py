"""Reads and runs the examples of the manual."""

import json
import os
import re
from pathlib import Path

from distill import Run
from distill.models.registry import MODELS
from tests.support import BIN_DIRECTORY, TINY_MEMORY_SETTINGS, get_tiny_settings, run_process

SHORT_TRAINING_FLAGS = ["--steps", "2", "--batch-size", "2", "--image-size", "64", "64"]
SMALL_MEMORY_FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in TINY_MEMORY_SETTINGS.items()]


def get_shortening_flags(arguments):
    """Return the flags that shorten `distill train ARGUMENTS`."""
    is_default_model = "memory" in arguments or {"--arch", "--config", "--init"}.isdisjoint(arguments)
    return SMALL_MEMORY_FLAGS if is_default_model else SHORT_TRAINING_FLAGS


def shrink_small_presets(monkeypatch):
    """Shorten the training of programs that use the preset `small`."""
    for name, model in MODELS.items():
        preset = model.presets.get("small", {}) | get_tiny_settings(name)
        monkeypatch.setattr(model, "presets", model.presets | {"small": preset})


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_plugin_example(page, dataset_directory):
    """Save the plug-in of `page` and run the command in its first line, in a shell without PYTHONPATH."""
    (source,) = (block for block in read_code_blocks(page, "python") if "DISTILL_PLUGINS" in block)
    file_name, command = re.match(r"# (\S+\.py)\b.*?(DISTILL_PLUGINS=.*)", source).groups()
    Path(file_name).write_text(source)
    environment = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    del environment["PYTHONPATH"]
    flags = [*SHORT_TRAINING_FLAGS, "--data", dataset_directory, "--out", "run"]
    run_process("sh", "-c", f'{command} "$@"', "sh", *flags, env=environment)
    return Run(Path("run"))
