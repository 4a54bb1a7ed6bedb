"""Submits jobs to Ray Tune, and records their results in the sweep's trials."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from sweeps.axis import MAX_TRIALS
from sweeps.resources import Node, TrialResources
from sweeps.scheduler import Rungs
from sweeps.state import Trial
from sweeps.trainable import Job, convert_result, run_job

MAX_JOBS = 100 * MAX_TRIALS  # more than any study has, with its reruns


class StatelessPickle:
    """Tune pickles its searcher and callbacks in order to resume. `SweepState` does that here."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class JobSearcher(StatelessPickle, Searcher):
    """Takes jobs lazily, so that each proposal sees the latest results. A stage starts after the previous one ends."""

    def __init__(self, stages: Iterator[Iterator[Job]]) -> None:
        super().__init__()
        self.stages = stages
        self.jobs: Iterator[Job] = iter(())
        self.running_ids: set[str] = set()

    def suggest(self, trial_id: str) -> Any:
        while (job := next(self.jobs, None)) is None:
            if self.running_ids:
                return None
            if (stage := next(self.stages, None)) is None:
                return Searcher.FINISHED
            self.jobs = stage
        self.running_ids.add(trial_id)
        return {"job": job}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.running_ids.discard(trial_id)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()  # Tune requires the file


class AshaScheduler(FIFOScheduler):
    """Ray's own ASHA has no public hook for the cutoff, and loses its rungs when a sweep resumes."""

    def __init__(self, rungs: Rungs) -> None:
        super().__init__()
        self.rungs = rungs

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        job = trial.config["job"]
        if "objective" not in result:
            return self.CONTINUE
        is_below_cutoff = self.rungs.record_result(
            job.rung_group, job.trial_name, result["progress"], result["objective"]
        )
        return self.STOP if is_below_cutoff and job.may_stop_early else self.CONTINUE


class TrialStateCallback(StatelessPickle, tune.Callback):
    """Applies Tune's events to `trials`. Calls `on_change` after each update, and `on_poll` in each of Tune's steps."""

    def __init__(
        self, trials: dict[str, Trial], on_change: Callable[[Trial], None], on_poll: Callable[[], None]
    ) -> None:
        self.trials, self.on_change, self.on_poll = trials, on_change, on_poll

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        self.on_poll()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._update_trial(trial, status="running")

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        self._update_trial(trial, **convert_result(self._get_trial(trial), result))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if self._get_trial(trial).status == "running":
            self._update_trial(trial, status="stopped")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        error_lines = str(trial.get_pickled_error() or trial.get_error() or "").splitlines()
        memory_line = next((line for line in error_lines if "memory" in line.lower()), "")
        message = f"The trial's process died, which most often means out of memory. {memory_line[:300]}"
        self._update_trial(trial, status="failed", retry=True, error=message.strip())

    def _get_trial(self, tune_trial: Any) -> Trial:
        return self.trials[tune_trial.config["job"].trial_name]

    def _update_trial(self, tune_trial: Any, **changes: Any) -> None:
        trial = self._get_trial(tune_trial)
        for name, value in changes.items():
            setattr(trial, name, value)
        self.on_change(trial)


def list_nodes() -> list[Node]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(int(counts.get("CPU", 0)), counts.get("GPU", 0)) for counts in resources]


def _run_trial(parameters: dict[str, Job], variables: dict[str, str]) -> None:
    run_job(parameters["job"], variables, tune.report)


def run_stages(
    stages: Iterator[Iterator[Job]],
    resources: TrialResources,
    callback: TrialStateCallback,
    rungs: Rungs,
    directory: Path,
    variables: dict[str, str],
) -> None:
    """Run all stages in one Tune experiment, so that they reuse workers. `variables` go to each trial's environment."""
    # `variables` may hold an API key. Unlike a job, a parameter stays in the object store and is not written to disk.
    trainable = tune.with_parameters(_run_trial, variables=variables)
    tune_config = tune.TuneConfig(
        search_alg=JobSearcher(stages),
        scheduler=AshaScheduler(rungs),
        num_samples=MAX_JOBS,
        max_concurrent_trials=resources.concurrent_trials,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    storage_path = str(directory / ".tune")  # Tune requires storage that all nodes share
    try:
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": resources.cpus, "gpu": resources.gpus}),
            tune_config=tune_config,
            run_config=tune.RunConfig("tune", storage_path=storage_path, callbacks=[callback], verbose=0),
        ).fit()
    finally:
        for path in directory.glob(".tune*"):
            shutil.rmtree(path, ignore_errors=True)
