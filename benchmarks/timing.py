"""The step rate of the real training function, in processes of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from distill import distributed, make_config, train
from distill.signals import StoppedError
from distill.training.diagnostics import StepTimer
from distill.training.trainer import Trainer

WARM_UP_STEPS = 4
ACCELERATE_CONFIGS = Path(__file__).parents[1] / "launch" / "accelerate"


def get_launcher_arguments(config_name: str, process_count: int) -> list[str]:
    flags = ["--config_file", str(ACCELERATE_CONFIGS / f"{config_name}.yaml"), "--num_processes", str(process_count)]
    return ["-m", "accelerate.commands.launch", *flags]


def time_training(
    settings: dict[str, Any], *directories: Path, launcher: list[str] | None = None, seconds: float = float("inf")
) -> list[dict[str, float]]:
    """Run one training for each of `directories` concurrently, for at most `seconds` after its warm-up."""
    command = [sys.executable, *(launcher or []), "-m", "benchmarks.timing", json.dumps(settings), str(seconds)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([*command, directory], env=environment) for directory in directories]
    try:
        for process in processes:
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, "training")
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    return [json.loads((directory / "timing.json").read_text()) for directory in directories]


def _run_timed_training(settings: dict[str, Any], seconds: float, directory: Path) -> None:
    config = make_config(settings | {"wandb.mode": "off"})
    timer = StepTimer(seconds, WARM_UP_STEPS)
    trainers: set[Trainer] = set()
    started_at = time.perf_counter()
    with distributed.manage_process_group():
        with suppress(StoppedError):
            train(config, directory, quiet=True, finish=False, callbacks=[trainers.add, timer])
        if distributed.get_rank() == 0:
            (trainer,) = trainers
            assert timer.start
            timing = {
                "rate": config.train.batch_size * timer.steps_per_second,
                "startup_seconds": timer.start[1] - started_at,
                "checkpoint_seconds": trainer.checkpoints.save_seconds,
                "has_graph": trainer.graph is not None,
                "gpu_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0,
            }
            (directory / "timing.json").write_text(json.dumps(timing))


if __name__ == "__main__":
    _run_timed_training(json.loads(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
