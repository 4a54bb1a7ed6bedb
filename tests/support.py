"""Helpers that several test modules use."""

import csv
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file

from distill import make_config
from distill.cli import cli
from distill.cli.options import run_command
from distill.models.registry import MODELS

ROOT = Path(__file__).parent.parent
DATA_DIRECTORY = ROOT.parent / "shared" / "data"
BIN_DIRECTORY = Path(sys.executable).parent
ARCHS = sorted(name for name, model in MODELS.items() if model.requires_gradient_steps)
TINY_SETTINGS = {
    "preset": "small",
    "image.size": (64, 64),
    "train.steps": 4,
    "train.batch_size": 4,
    "train.precision": "fp32",
}
TINY_MEMORY_SETTINGS = {"image.size": (84, 84), "model.bank_size": 512, "score.sigma": 2}

needs_real_data = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(), reason="the public datasets are not beside the checkout"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def get_tiny_settings(arch):
    return TINY_MEMORY_SETTINGS if arch == "memory" else TINY_SETTINGS


def make_test_config(arch, data, settings=None):
    return make_config({"arch": arch, "data.source": str(data), **get_tiny_settings(arch), **(settings or {})})


def make_flags(arch, data, settings=None):
    settings = get_tiny_settings(arch) | (settings or {})
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    return ["--arch", arch, "--data", str(data), *assignments]


def create_shared_directory(tmp_path_factory, name, fill):
    """Return a directory that the first xdist worker to ask for it passes to `fill`."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    marker = directory.with_suffix(".filled")
    with FileLock(directory.with_suffix(".lock")):
        if not marker.exists():
            directory.mkdir()
            fill(directory)
            marker.touch()
    return directory


def run_cli(*arguments):
    """Run the command line in this process, and return its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        run_command(cli, [str(argument) for argument in arguments])
    return exit_info.value.code or 0


def get_error_message(capsys, *arguments):
    """Run a command that must fail, and return its one line of error output."""
    capsys.readouterr()
    assert run_cli(*arguments) != 0
    (line,) = capsys.readouterr().err.splitlines()
    return line


@functools.cache
def get_network_namespace_prefix():
    """Return a prefix that runs a command in a loopback-only network namespace, if the system permits one."""
    setup = 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", setup, "sh"]
    try:
        return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
    except FileNotFoundError:
        return []


def start_process(*command, **options):
    command = [*get_network_namespace_prefix(), *map(str, command)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def run_process(*command, status=0, timeout=400, **options):
    process = start_process(*command, **options)
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def get_launcher_command(processes, config="cpu"):
    file = ROOT / "launch" / "accelerate" / f"{config}.yaml"
    return [BIN_DIRECTORY / "accelerate", "launch", "--config_file", file, "--num_processes", processes]


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def count_logged_steps(directory):
    log = Path(directory) / "log.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_same_weights(first, second):
    first, second = (load_file(Path(directory) / "model.safetensors") for directory in (first, second))
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


def make_noise_image(seed, shape=(48, 48)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save_image(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def make_square_mask(value=255, at=8, shape=(48, 48)):
    mask = np.zeros(shape, np.uint8)
    mask[at : at + 8, at : at + 8] = value
    return mask
