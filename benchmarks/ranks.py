"""Two one-thread DDP ranks against two independent one-thread runs: `[ARCH...]`."""

import os
import sys
from pathlib import Path

from benchmarks.common import BOTTLE, format_spread, open_benchmark_directory
from benchmarks.timing import get_launcher_arguments, time_training
from distill.training.checkpoint import CHECKPOINT_SECONDS

STEP_COUNT, BATCH_SIZE_PER_PROCESS, ROUND_COUNT = 20, 8, 3


def run_comparison(arch: str, directory: Path) -> None:
    settings = {"arch": arch, "preset": "small", "data.source": str(BOTTLE), "train.steps": STEP_COUNT}
    single_settings = settings | {"train.batch_size": BATCH_SIZE_PER_PROCESS}
    ddp_settings = settings | {"train.batch_size": 2 * BATCH_SIZE_PER_PROCESS}
    independent_rates, ddp_timings = [], []
    for index in range(ROUND_COUNT):
        timings = time_training(single_settings, directory / f"{index}-a", directory / f"{index}-b")
        independent_rates.append(sum(timing["rate"] for timing in timings))
        ddp_timings += time_training(
            ddp_settings, directory / f"{index}-ddp", launcher=get_launcher_arguments("cpu", 2)
        )
    ddp_rates = [timing["rate"] for timing in ddp_timings]
    efficiencies = [100 * ddp / independent for ddp, independent in zip(ddp_rates, independent_rates)]
    checkpoint_percents = [100 * timing["checkpoint_seconds"] / CHECKPOINT_SECONDS for timing in ddp_timings]
    print(
        f"{arch}: independent {format_spread(independent_rates)} images/s, DDP {format_spread(ddp_rates)}, "
        f"efficiency {format_spread(efficiencies)}%, checkpoints {format_spread(checkpoint_percents, 2)}%",
        flush=True,
    )


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    for name in sys.argv[1:] or ["mst", "bsdrd"]:
        with open_benchmark_directory() as temporary_directory:
            run_comparison(name, temporary_directory)
