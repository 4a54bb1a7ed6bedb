"""Training speed of the full-size models, on generated images and random weights: `[--rehearse] [ARCH...]`.

It needs no network. `--rehearse` takes a few small steps on any device, to check this script.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click
import torch
from accelerate.utils import patch_environment

from benchmarks.common import DISTILL, ask_peer, link_all, measure_process, open_benchmark_directory
from benchmarks.timing import WARM_UP_STEPS, get_launcher_arguments, time_training
from distill import make_config
from distill.models.registry import MODELS
from distill.models.weights import RANDOM
from distill.reports.tables import print_table
from shards.cache import get_demo_source
from shards.samples import DEMO

ARCHS = [name for name, model in MODELS.items() if model.requires_gradient_steps]
TIMED_SECONDS = 2
PEER_STEPS = 40
COMMAND_STEPS = 500
MODES = {
    "plain step": {"train.cuda_graph": False, "train.compile": False},
    "graph": {"train.compile": False},
    "compiled graph": {"train.compile": True},
}
REHEARSAL_SETTINGS = {
    "preset": "small",
    "image.size": 64,
    "train.batch_size": 2,
    "train.steps": WARM_UP_STEPS + 2,
    "train.compile": False,
}


def get_settings(arch: str) -> dict[str, Any]:
    weights = {f"model.{name}_weights": RANDOM for name in MODELS[arch].list_backbone_options()}
    return {"arch": arch, "data.source": DEMO, "train.steps": 10**6, "wandb.mode": "off"} | weights


def measure_peer(settings: dict[str, Any], directory: Path) -> str:
    """Return the images/s of anomalib on the same network and batch, in the faster of fp32 and bf16."""
    if settings["arch"] != "rd" or not Path(os.environ.get("PEER_PYTHON", "")).is_file():
        return "-"
    config = make_config(settings)
    link_all(10 * sorted(get_demo_source().glob("train/good/*")), directory / "train")
    arguments = config.model["teacher"].partition(".")[0], config.train.batch_size, PEER_STEPS
    rates = [ask_peer("rate", directory, *arguments, precision)["rate"] for precision in ("32-true", "bf16-mixed")]
    return f"{max(rates):.0f}"


def measure_command(settings: dict[str, Any], directory: Path) -> str:
    """Return the wall seconds of `distill train`, from the interpreter's start to the report."""
    config_file = directory / "config.yaml"
    config_file.write_text(json.dumps(settings))
    seconds, _ = measure_process(*DISTILL, "train", "--config", config_file, "--out", directory / "command")
    return f"{seconds:.0f}"


def measure_all_gpus(settings: dict[str, Any], directory: Path) -> str:
    """Return the images/s of all GPUs, each with the batch of a single one."""
    gpu_count = torch.cuda.device_count()
    if gpu_count < 2:
        return "-"
    settings = settings | {"train.batch_size": gpu_count * make_config(settings).train.batch_size}
    launcher = get_launcher_arguments("multi_gpu", gpu_count)
    (timing,) = time_training(settings, directory / "all", launcher=launcher, seconds=TIMED_SECONDS)
    return f"{timing['rate']:.0f}"


def measure_model(arch: str, overrides: dict[str, Any], directory: Path) -> dict[str, str]:
    settings = get_settings(arch)
    timings = {
        name: time_training(settings | mode | overrides, directory / name, seconds=TIMED_SECONDS)[0]
        for name, mode in MODES.items()
    }
    if torch.cuda.is_available() and not (timings["graph"]["has_graph"] and timings["compiled graph"]["has_graph"]):
        sys.exit(f"Error: the step of {arch} was not captured.")
    return {
        "model": arch,
        "batch": str(make_config(settings | overrides).train.batch_size),
        "anomalib": measure_peer(settings | overrides, directory),
        **{name: f"{timing['rate']:.0f}" for name, timing in timings.items()},
        "graph, all GPUs": measure_all_gpus(settings | MODES["graph"] | overrides, directory),
        "start-up s": " / ".join(f"{timing['startup_seconds']:.0f}" for timing in timings.values()),
        "GB": f"{timings['graph']['gpu_bytes'] / 1e9:.1f}",
        "command s": measure_command(settings | {"train.steps": COMMAND_STEPS} | overrides, directory),
    }


@click.command(help=__doc__)
@click.argument("archs", nargs=-1, type=click.Choice(ARCHS))
@click.option("--rehearse", is_flag=True)
def main(archs: tuple[str, ...], rehearse: bool) -> None:
    if not (rehearse or torch.cuda.is_available()):
        sys.exit("Error: this benchmark needs a CUDA GPU, and PyTorch finds none.")
    rows = []
    for arch in archs or ARCHS:
        with open_benchmark_directory() as directory, patch_environment(TORCHINDUCTOR_CACHE_DIR=directory / "kernels"):
            rows.append(measure_model(arch, REHEARSAL_SETTINGS if rehearse else {}, directory))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, PyTorch {torch.__version__}. Rates are images/s; the command trains {COMMAND_STEPS} steps.")
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])


if __name__ == "__main__":
    main()
