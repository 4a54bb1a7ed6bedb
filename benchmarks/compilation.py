"""Training with and without `torch.compile`, alternating, for the `small` models on a CPU: `[ARCH...]`."""

import sys

from accelerate.utils import patch_environment

from benchmarks.common import BOTTLE, format_spread, open_benchmark_directory
from benchmarks.timing import time_training

ROUND_COUNT = 2
TIMED_SECONDS = 8


def run_comparison(arch: str) -> None:
    settings = {"arch": arch, "preset": "small", "data.source": str(BOTTLE)}
    plain_rates, speedups, compile_seconds = [], [], []
    with open_benchmark_directory() as directory, patch_environment(TORCHINDUCTOR_CACHE_DIR=directory / "kernels"):
        for index in range(ROUND_COUNT):
            (plain,), (compiled,) = (
                time_training(settings | {"train.compile": flag}, directory / f"{index}-{flag}", seconds=TIMED_SECONDS)
                for flag in (False, True)
            )
            plain_rates.append(plain["rate"])
            speedups.append(compiled["rate"] / plain["rate"])
            compile_seconds.append(compiled["startup_seconds"] - plain["startup_seconds"])
    print(
        f"{arch}: {format_spread(plain_rates)} images/s, compiled {format_spread(speedups, 2)} x, "
        f"after {compile_seconds[0]:.0f} s of compilation, or {compile_seconds[-1]:.0f} s from the cache",
        flush=True,
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["fast", "bsdrd"]:
        run_comparison(name)
