"""Runs a shell script against its own two-node SLURM cluster, which can reach only loopback."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distill.training.support import make_miniature_flags
from tests.support import BIN_DIRECTORY, ROOT

LAUNCH_DIRECTORY = ROOT / "launch"
SHELL_FUNCTIONS = """
set -eu
wait_until() { for _ in $(seq 1500); do eval "$1" && return; sleep 0.2; done; echo "timed out: $1"; return 1; }
has_logged_steps() { [[ -f $1/log.jsonl && $(wc -l <"$1/log.jsonl") -ge $2 ]]; }
is_queue_empty() { [[ -z $(squeue --noheader) ]]; }
is_pending() { scontrol show job "$1" | grep -q JobState=PENDING; }
"""

_has_slurm = shutil.which("slurmctld") and os.geteuid() == 0
needs_slurm = pytest.mark.skipif(not (_has_slurm or os.environ.get("CI")), reason="needs root and SLURM")


def run_on_cluster(script, **variables):
    """Return the output of `script` and the logs of its jobs. `variables` also go to tests/with-slurm."""
    environment = os.environ | {
        "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
        "VIRTUAL_ENV": sys.prefix,
        "RAY_worker_niceness": "0",  # otherwise tests that run in parallel starve Ray's workers
    }
    command = [ROOT / "tests" / "with-slurm", "bash", "-c", SHELL_FUNCTIONS + script]
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=600)
    logs = "".join(path.read_text() for path in sorted([*Path().glob("slurm-*.out"), *Path().glob("*.log")]))
    assert result.returncode == 0, result.stdout + result.stderr + logs
    return result.stdout, logs


def format_flags(data, step_count=4):
    return shlex.join(make_miniature_flags("rd", data, {"train.steps": step_count}))


def replace_training_process(shell_code):
    """Return a PATH whose `python` runs `shell_code` instead of launch/train.py."""
    path = Path("bin/python").absolute()
    path.parent.mkdir()
    path.write_text(f'#!/usr/bin/env bash\n[[ $1 == */train.py ]] || exec {sys.executable} "$@"\n{shell_code}\n')
    path.chmod(0o755)
    return f"{path.parent}:{os.environ['PATH']}"
