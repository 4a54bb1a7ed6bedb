"""Timing of commands, calls to anomalib, and the paths of the public datasets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from accelerate.utils import patch_environment

DATA = Path(os.environ.get("DATA", "../shared/data")).absolute()
BOTTLE = DATA / "mvtec/bottle"
METAL_PLATE = DATA / "mpdd/metal_plate"
MAGNETIC_TILE = DATA / "magnetic-tile-by-tile.csv"
MAGNETIC_TILE_BY_IMAGE = DATA / "magnetic-tile-by-image.csv"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # anomalib imports openvino
PEER_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}
DISTILL = (sys.executable, "-m", "distill.cli")
DISTILL_SWEEP = (sys.executable, "-m", "sweeps.run")

# A child's peak memory starts at the size of its parent, so this small process starts the measured command.
_PEAK_MEMORY_SCRIPT = """
import pathlib, resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
pathlib.Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


@contextmanager
def open_benchmark_directory() -> Iterator[Path]:
    """Yield a temporary directory, and use an empty cache in it, so that every measurement includes packing."""
    with tempfile.TemporaryDirectory() as directory, patch_environment(DISTILL_CACHE=f"{directory}/cache"):
        yield Path(directory)


def run_benchmarks(**benchmarks: Callable[[Path], None]) -> None:
    """Run the benchmarks that the command line names, or else all, each in a new directory."""
    if unknown_names := set(sys.argv[1:]) - set(benchmarks):
        sys.exit(f"Unknown benchmark {min(unknown_names)}. Benchmarks: {', '.join(benchmarks)}.")
    for name in sys.argv[1:] or benchmarks:
        with open_benchmark_directory() as directory:
            benchmarks[name](directory)


def link_all(files: Iterable[Path], directory: Path) -> Path:
    """Create `directory` with a numbered symbolic link to each of `files`."""
    directory.mkdir(parents=True)
    for index, file in enumerate(files):
        (directory / f"{index}{file.suffix}").symlink_to(file)
    return directory


def get_peer_command(task: str, directory: Path, *arguments: object) -> list[str]:
    """PEER_PYTHON is the interpreter of an environment with anomalib, which `make bench` creates."""
    script = Path(__file__).with_name("peer.py")
    return [os.environ["PEER_PYTHON"], "-P", *map(str, (script, task, directory, *arguments))]


def ask_peer(task: str, directory: Path, *arguments: object) -> dict[str, float]:
    """Run a task of peer.py, and return its measurements."""
    measure_process(*get_peer_command(task, directory, *arguments))
    return json.loads((directory / "peer.json").read_text())


def measure_process(*command: object) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and its peak resident memory in megabytes."""
    with tempfile.NamedTemporaryFile("r") as peak_file:
        wrapper = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, peak_file.name]
        started_at = time.perf_counter()
        process = subprocess.run([*wrapper, *map(str, command)], capture_output=True)
        seconds = time.perf_counter() - started_at
        if process.returncode:
            sys.exit(process.stderr.decode(errors="replace")[-4000:])
        return seconds, int(peak_file.read()) / 1024


def format_spread(values: Sequence[float], digits: int = 1) -> str:
    """Format `values` as "median (minimum-maximum)"."""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
