"""One Ray node of a SLURM job: `python -m sweeps.node JOB_DIRECTORY`, as a step with one task per node.

The nodes and sweep.sbatch communicate through files in JOB_DIRECTORY. Each node creates `checked-N` when its GPUs are
usable. Node 0 starts the head and writes `address`. All nodes exit when `running` disappears.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil

from distill.cli.options import PATH, run_command
from distill.device import get_device
from distill.signals import STOP_FILE_VARIABLE
from shards.errors import UserError
from shards.files import write_text
from sweeps.cluster import NODE_TIMEOUT_SECONDS, OBJECT_STORE_BYTES, STOP_SIGNALS, create_ray_home, prepare_daemon_start

POLL_SECONDS = 0.5


@click.command()
@click.argument("job_directory", type=PATH)
def run_node(job_directory: Path) -> int:
    if not Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "")).is_file():
        raise UserError("A sweep over several nodes needs a token file in RAY_AUTH_TOKEN_PATH.")
    get_device()  # raises if SLURM allocated GPUs that PyTorch cannot use
    for number in STOP_SIGNALS:  # preemption signals the job's steps, but not the driver in the batch script
        signal.signal(number, lambda number, frame: Path(os.environ[STOP_FILE_VARIABLE]).touch())
    node_index = int(os.environ["SLURM_NODEID"])
    (job_directory / f"checked-{node_index}").touch()

    session_directory = Path("/tmp", f"ray-{job_directory.name[-8:]}")  # Ray requires the same path on every node
    session_directory.mkdir(0o700, exist_ok=True)
    if node_index == 0:
        head_port = _find_free_port()
        options = ["--head", f"--port={head_port}", "--include-dashboard=false", f"--temp-dir={session_directory}"]
    else:
        head_port = None
        options = [f"--address={_wait_for_address(job_directory)}"]
    try:
        return _run_ray(options, job_directory, head_port)
    finally:
        shutil.rmtree(session_directory, ignore_errors=True)


def _run_ray(options: list[str], job_directory: Path, head_port: int | None) -> int:
    """Run `ray start` until the sweep is done, and return the exit status."""
    address_file, running_file = job_directory / "address", job_directory / "running"
    with create_ray_home() as home:
        with prepare_daemon_start(home):
            process = subprocess.Popen([*_get_start_command(), *options], stdout=subprocess.DEVNULL)
        try:
            while process.poll() is None and running_file.exists():
                if head_port and not address_file.exists() and _is_listening(head_port):
                    write_text(address_file, f"{os.environ['MASTER_ADDR']}:{head_port}")
                time.sleep(POLL_SECONDS)
            return 1 if running_file.exists() else 0
        finally:
            _kill_process_tree(process.pid)
            process.wait()


def _kill_process_tree(pid: int) -> None:
    """Ray's processes block SIGTERM, and its workers would outlive their parent by several seconds."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _get_start_command() -> list[str]:
    return [
        sys.executable,
        *("-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
        f"--num-cpus={os.environ['SLURM_CPUS_ON_NODE']}",
        f"--num-gpus={os.environ.get('SLURM_GPUS_ON_NODE', 0)}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        # The operating system chooses the ports, so that jobs can share a node.
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    ]


def _wait_for_address(job_directory: Path) -> str:
    address_file = job_directory / "address"
    deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
    while not address_file.exists():
        if time.monotonic() > deadline:
            raise UserError(f"Ray's head did not write {address_file} within {NODE_TIMEOUT_SECONDS} s.")
        time.sleep(POLL_SECONDS)
    return address_file.read_text()


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    run_command(run_node)
