"""The function that a Ray worker runs for one trial: it calls `train` for each run, and reports the results."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import patch_environment

from distill.data import open_data
from distill.inference.detector import NonFiniteScoreError
from distill.runs import Run, read_json_lines
from distill.signals import STOP_FILE_VARIABLE, StoppedError
from distill.training.checkpoint import DivergenceError
from shards.errors import UserError
from sweeps.launcher import TrainingCall, start_other_ranks
from sweeps.sharing import share_training, train_shared_modules
from sweeps.state import Trial

MAX_ERROR_LENGTH = 400

type ResultSink = Callable[[dict[str, Any]], None]


@dataclass
class Job:
    trial_name: str
    calls: list[TrainingCall]  # one for each seed and dataset
    may_stop_early: bool
    rung_group: str  # only trials of one group are compared at a rung
    process_count: int
    thread_count: int
    stop_file: Path
    use_cpu: bool


class Reporter:
    """Sends a job's results to the driver, where `TrialStateCallback` and `AshaScheduler` read them."""

    def __init__(self, run_count: int, send_result: ResultSink) -> None:
        self.run_count, self.send_result = run_count, send_result
        self.final_rows: list[dict[str, Any]] = []  # the last validation row of each finished run
        self.node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.reported_at = time.monotonic()

    def report(self, **result: Any) -> None:
        now = time.monotonic()
        seconds, self.reported_at = now - self.reported_at, now
        self.send_result({"seconds": seconds, "node": self.node, **result})

    def report_validation(self, row: dict[str, Any]) -> None:
        if row["progress"] < 1:  # `report_run` sends the last row, after its checkpoint is written
            self.report(**self._summarize(row))

    def report_run(self, run: Run) -> None:
        row = read_json_lines(run.validation_file)[-1]
        result = self._summarize(row)
        self.final_rows.append(row)
        if len(self.final_rows) == self.run_count:
            result["run_objectives"] = [final_row["objective"] for final_row in self.final_rows]
        self.report(**result)

    def _summarize(self, latest_row: dict[str, Any]) -> dict[str, Any]:
        rows = [*self.final_rows, latest_row]
        return {
            "progress": round((len(self.final_rows) + latest_row["progress"]) / self.run_count, 5),
            "objective": fmean(row["objective"] for row in rows),
            "steps": sum(row["step"] for row in rows),
            "synthetic": any(row["synthetic"] for row in rows),
        }


def convert_result(trial: Trial, result: dict[str, Any]) -> dict[str, Any]:
    """Return the changes to the fields of `trial` for one result of a `Reporter`."""
    changes = {"seconds": trial.seconds + result["seconds"], "node": result["node"]}
    if "error" in result:
        return changes | {"status": "failed", "error": result["error"], "retry": result["retry"]}
    if "paused" in result:
        return changes | {"status": "waiting"}
    earlier_points = [point for point in trial.curve if point[0] < result["progress"]]
    curve = [*earlier_points, (result["progress"], result["objective"])]
    changes |= {"curve": curve, "steps": result["steps"], "synthetic": result["synthetic"]}
    if run_objectives := result.get("run_objectives"):
        dataset_count = len(run_objectives) // len(range(*trial.seeds))
        objectives_by_seed = itertools.batched(run_objectives, dataset_count, strict=True)
        changes |= {"status": "finished", "by_seed": [fmean(objectives) for objectives in objectives_by_seed]}
    return changes


def run_job(job: Job, variables: dict[str, str], send_result: ResultSink) -> None:
    """Run a job with the environment `variables`. An error is reported, not raised, so that the worker is reused."""
    reporter = Reporter(len(job.calls), send_result)
    torch.set_num_threads(job.thread_count)
    variables = variables | {STOP_FILE_VARIABLE: str(job.stop_file)}
    if job.use_cpu:  # Ray does not hide GPUs from a trial that requests none
        variables["ACCELERATE_USE_CPU"] = "true"
    try:
        with patch_environment(**variables):
            train_shared_modules(job.calls, lambda call: _train_run(call, job.process_count))
            for call in job.calls:
                with share_training(call):
                    _train_run(call, job.process_count, reporter.report_validation)
                reporter.report_run(Run(call.directory))
    except StoppedError:
        reporter.report(paused=True)
    except DivergenceError as error:
        reporter.report(error=error.cause, retry=False)
    except NonFiniteScoreError as error:
        reporter.report(error=str(error), retry=False)
    except torch.AcceleratorError:  # the worker's CUDA context is unusable
        raise
    except Exception as error:
        message = " ".join(str(error).split())[:MAX_ERROR_LENGTH]
        prefix = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        reporter.report(error=prefix + message, retry=True)
    finally:
        torch.cuda.empty_cache()


def _train_run(
    call: TrainingCall, process_count: int, on_validation: Callable[[dict[str, Any]], None] | None = None
) -> None:
    if open_data(call.config, call.data_hash).hash != call.data_hash:
        raise UserError(f"{call.config.data.source}: has changed since the sweep began.")
    try:
        with start_other_ranks(call, process_count):
            call.run(on_validation)
    except DivergenceError as error:
        # The full message names a checkpoint that the driver deletes.
        Run(call.directory).update_state(error=error.cause)
        raise
