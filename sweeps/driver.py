"""The stages of a sweep: search, rerun, finish the winner, evaluate. Each resumes from the `SweepState`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from distill.reports.compare import write_latex_table
from distill.settings import dump_yaml
from distill.signals import StoppedError, StopRequest
from shards.errors import UserError
from shards.files import create_numbered_directory, lock_directory, remove_path, write_text
from sweeps.calls import WINNER, list_calls, list_trial_runs, list_winner_runs, make_best_config, prepare_winner_calls
from sweeps.cluster import connect
from sweeps.launcher import TrainingCall
from sweeps.plan import Plan
from sweeps.progress import ProgressDisplay
from sweeps.ranking import REFERENCE_TRIAL, get_top_trials, rank_trials
from sweeps.report import write_results
from sweeps.resources import TrialResources, choose_trial_resources, count_trials_per_gpu
from sweeps.results import TABLE_FILE
from sweeps.scheduler import Rungs
from sweeps.search import iterate_points
from sweeps.state import DATA_HASHES_KEY, SweepState, Trial, read_data_hashes
from sweeps.trainable import Job
from sweeps.trial_environment import resolve_wandb_variables
from sweeps.wandb_leaderboard import log_leaderboard

type Stage = Iterator[tuple[Trial, list[TrainingCall]]]


def run_sweep(plan: Plan, output_directory: Path | None = None, address: str | None = None) -> SweepState:
    """Run the sweep in `output_directory`, or resume it. `address` is that of an existing Ray cluster."""
    plan.check()
    stored_hashes = read_data_hashes(output_directory)
    weight_checksums = plan.fetch_weights()
    identity = plan.get_identity() | {DATA_HASHES_KEY: plan.prepare_data(stored_hashes)}
    directory = (output_directory or create_numbered_directory(Path("runs"), plan.name)).absolute()
    with lock_directory(directory):
        state = SweepState(directory, identity, plan.get_default_identity())
        if not state.is_finished:
            state.check_weights(weight_checksums)
            print(f"Sweeping into {directory}", flush=True)
            with connect(address):
                Driver(plan, state).run()
    return state


class Driver:
    def __init__(self, plan: Plan, state: SweepState) -> None:
        self.plan, self.study, self.state = plan, plan.study, state
        self.stop = StopRequest()
        self.stop_file = state.directory / ".stop"  # when it appears, running trials save and return
        self.stop_file.unlink(missing_ok=True)
        self.display = ProgressDisplay(plan, state)
        self.submitted_trials: dict[str, Trial] = {}
        self.started_at = time.monotonic() - state.content["seconds"]
        for trial in state.trials.values():  # the study may have grown
            trial.settings = plan.base_point | trial.settings
            if trial.status == "stopped" and self.study.evaluate == "all":
                trial.status = "waiting"
        if "winner" not in state.content and list_winner_runs(plan, state.directory)[0].exists:  # before format 3
            state.update_content(winner=rank_trials(state)[0].trial.name)

    @property
    def elapsed_seconds(self) -> float:
        """The sweep's duration, including earlier attempts."""
        return time.monotonic() - self.started_at

    def run(self) -> None:
        with self.stop.handle_signals("SIGINT", "SIGTERM", "SIGUSR1"):
            try:
                self._run_trials()
                self._check_results()
            finally:
                write_results(self.plan, self.state)
            self._finish_sweep()

    def _run_trials(self) -> None:
        from sweeps.tuner import TrialStateCallback, list_nodes, run_stages  # imports Ray, so it waits for `connect`

        nodes = list_nodes()
        resources = choose_trial_resources(self.study.resources, nodes, count_trials_per_gpu(self.plan, nodes))
        callback = TrialStateCallback(self.submitted_trials, self._record_change, self._forward_stop_request)
        rungs = Rungs((self._get_rung_group(trial), trial) for trial in self.state.search_trials)
        variables = resolve_wandb_variables(self.plan.base_config.wandb)
        stages = (self._iterate_jobs(stage, resources) for stage in self._iterate_stages())
        with self.display.live:
            run_stages(stages, resources, callback, rungs, self.state.directory, variables)

    def _iterate_stages(self) -> Iterator[Stage]:
        yield self._attach_calls(self._iterate_search_trials())
        if not self.stop and not self.state.content["searched"]:
            self.state.update_content(searched=True, search_seconds=self.elapsed_seconds)
        later_stages = (
            self._attach_calls(self._iterate_added_seeds()),
            self._attach_calls(self._iterate_finalist_seeds()),
            self._iterate_winner(),
            self._iterate_evaluations(),
        )
        for stage in later_stages:
            if not self.stop and get_top_trials(self.state, 1):
                yield stage

    def _attach_calls(self, trials: Iterator[Trial]) -> Stage:
        return ((trial, list_calls(self.plan, self.state, trial)) for trial in trials)

    def _iterate_search_trials(self) -> Iterator[Trial]:
        yield from [trial for trial in self.state.search_trials if not trial.has_ended]
        # A stored sweep keeps to its first trial's method, since a trained submodule raises the early objectives.
        shares_modules = self.plan.shares_modules and self.state.content["format"] >= 3
        for point in () if self.state.content["searched"] else iterate_points(self.plan, self.state):
            if self.stop or self._is_time_exhausted():
                return
            yield self.state.add_trial(point, self.study.seeds, shares_modules)

    def _is_time_exhausted(self) -> bool:
        if not self.study.minutes or not self.state.search_trials:
            return False
        return self.elapsed_seconds > 60 * self.study.minutes

    def _iterate_added_seeds(self) -> Iterator[Trial]:
        """Yield the reruns that bring the finished trials of a grown sweep to the study's `seeds`."""
        finished_trials = [trial for trial in self.state.search_trials if trial.status == "finished"]
        yield from self._iterate_reruns(finished_trials, self.study.seeds)

    def _iterate_finalist_seeds(self) -> Iterator[Trial]:
        finalists = get_top_trials(self.state, self.study.finalists) if self.study.finalists else []
        yield from self._iterate_reruns(finalists, self.study.final_seeds)

    def _iterate_reruns(self, trials: list[Trial], seed_count: int) -> Iterator[Trial]:
        """Add a rerun for each seed below `seed_count` that one of `trials` lacks. Yield all that have not ended."""
        for trial in trials:
            for seed in range(trial.seeds[1], seed_count):
                rerun = trial.derive(f"{trial.name}-seed{seed}", (seed, seed + 1))
                if rerun.name not in self.state.trials:
                    self.state.save_trial(rerun)
        yield from [trial for trial in self.state.trials.values() if trial.rerun_of and not trial.has_ended]

    def _iterate_winner(self) -> Stage:
        """Yield a trial that continues a copy of the best trial's runs, and is the first to score the test split."""
        best_trial = rank_trials(self.state)[0].trial
        yield best_trial.derive(WINNER, (0, 1)), prepare_winner_calls(self.plan, self.state, best_trial)

    def _iterate_evaluations(self) -> Stage:
        for trial in list(self.state.trials.values()) if self.study.evaluate == "all" else []:
            runs = [run for *_, run in list_trial_runs(self.plan, self.state, trial)]
            if trial.status == "finished" and not all(run.is_finished for run in runs):
                evaluation = trial.derive(f"{trial.name}-test", trial.seeds)
                yield evaluation, list_calls(self.plan, self.state, trial, finish=True)

    def _iterate_jobs(self, stage: Stage, resources: TrialResources) -> Iterator[Job]:
        process_count = self.study.resources.processes
        for trial, calls in stage:
            if self.stop:
                return
            self.submitted_trials[trial.name] = trial
            yield Job(
                trial.name,
                calls,
                may_stop_early=self.study.stops_early and not trial.rerun_of and trial.name != REFERENCE_TRIAL,
                rung_group=self._get_rung_group(trial),
                process_count=process_count,
                thread_count=max(1, resources.cpus // process_count),
                stop_file=self.stop_file,
                use_cpu=not resources.gpus,
            )

    def _get_rung_group(self, trial: Trial) -> str:
        return self.plan.get_rung_group(trial.settings, len(range(*trial.seeds)))

    def _forward_stop_request(self) -> None:
        if self.stop:
            self.stop_file.touch()

    def _record_change(self, trial: Trial) -> None:
        if trial.name not in self.state.trials:  # it finishes runs, whose directories hold its state
            return
        self.state.save_trial(trial)
        self.state.update_content(seconds=self.elapsed_seconds)
        if trial.has_ended and self.study.evaluate != "all":
            self._delete_unneeded_checkpoints()
        self.display.show_trial(trial)

    def _delete_unneeded_checkpoints(self) -> None:
        finalist_names = {trial.name for trial in get_top_trials(self.state, self.study.finalists)}
        for trial in self.state.trials.values():
            if trial.has_ended and not trial.retry and trial.name not in finalist_names:
                self.state.delete_checkpoints(trial)

    def _check_results(self) -> None:
        """Raise unless the sweep has a finished winner."""
        if self.stop:
            raise StoppedError(f"The sweep is stopped and saved. Repeat the command with --out {self.state.directory}.")
        if not get_top_trials(self.state, 1):
            errors = [trial.error for trial in self.state.search_trials if trial.error]
            raise UserError(f"No trial finished; {len(errors)} failed. The first cause: {next(iter(errors), 'none')}")
        winner = self.submitted_trials[WINNER]
        if winner.status != "finished":
            raise UserError(f"Trial {winner.rerun_of} won, but finishing it failed: {winner.error}")
        for trial in self.submitted_trials.values():
            if trial.name not in self.state.trials and trial.status != "finished":
                message = f"Evaluating trial {trial.rerun_of} failed: {trial.error}"
                if trial.retry:
                    raise UserError(f"{message} Repeat the command with --out {self.state.directory}.")
                print(message, file=sys.stderr)

    def _finish_sweep(self) -> None:
        for trial in self.state.trials.values():
            self.state.delete_checkpoints(trial)
        remove_path(self.state.feature_directory)
        if self.study.evaluate == "all":
            write_latex_table([self.state.directory], self.state.directory / TABLE_FILE)
        log_leaderboard(self.plan, self.state)
        config = make_best_config(self.plan, self.state, self.state.trials[self.state.content["winner"]])
        write_text(self.state.best_config_file, dump_yaml(config.model_dump(mode="json")))
