"""Helpers for the tests of sweeps."""

import itertools
import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from distill.cli.options import run_command
from sweeps.plan import Plan
from sweeps.resources import Node
from sweeps.run import command
from sweeps.study import read_study
from sweeps.trainable import convert_result, run_job
from tests.support import ROOT

SWEEP_COMMAND = sys.executable, ROOT / "sweeps" / "run.py"


def run_sweep_command(*arguments):
    """Run a command that does not start Ray in this process, and return its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        run_command(command, [str(argument) for argument in arguments])
    return exit_info.value.code or 0


def write_study(text):
    path = Path("study.yaml")
    path.write_text(text)
    return path


def make_plan(text, settings=None):
    return Plan("study", read_study(write_study(text)), [("", {"data.source": "demo"} | (settings or {}))])


def read_trials(directory):
    return {path.parent.name: json.loads(path.read_text()) for path in Path(directory).glob("trials/*/trial.json")}


def use_serial_executor(monkeypatch):
    """Replace Ray by a loop that runs each job in this process. Ray takes longer to start than tiny trials to run."""

    def run_stages(stages, resources, callback, rungs, directory, variables):
        for job in itertools.chain.from_iterable(stages):
            trial = callback.trials[job.trial_name]
            run_job(job, variables, partial(apply_result, trial, callback))

    def apply_result(trial, callback, result):
        for name, value in convert_result(trial, result).items():
            setattr(trial, name, value)
        callback.on_change(trial)

    tuner = SimpleNamespace(
        TrialStateCallback=lambda trials, on_change, on_poll: SimpleNamespace(trials=trials, on_change=on_change),
        list_nodes=lambda: [Node(torch.get_num_threads(), 0)],
        run_stages=run_stages,
    )
    monkeypatch.setitem(sys.modules, "sweeps.tuner", tuner)
    monkeypatch.setattr("sweeps.driver.connect", nullcontext)
    monkeypatch.setattr("sweeps.resources.CPU_TRIALS_PER_NODE", 1)  # keeps this process's thread count
