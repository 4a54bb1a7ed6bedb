"""The runs of a trial: their configs, directories, W&B names and shared work."""

import hashlib
import itertools
import os
import shutil
from pathlib import Path

from distill.config import Config
from distill.data import choose_geometry, open_data
from distill.runs import Run
from distill.settings import Settings
from shards.files import atomic_write, create_numbered_directory
from sweeps.configs import get_training_key, list_module_configs
from sweeps.launcher import TrainingCall
from sweeps.plan import Plan
from sweeps.ranking import REFERENCE_TRIAL
from sweeps.state import DATA_HASHES_KEY, SweepState, Trial
from sweeps.study import format_point

WINNER = "winner"
MAX_TAG_LENGTH = 64  # W&B's limit


def list_winner_runs(plan: Plan, directory: Path) -> list[Run]:
    """Return the winner's run for each of `plan.dataset_names`."""
    dataset_count = len(plan.study.datasets)
    names = [f"{WINNER}-{number}" for number in range(1, dataset_count + 1)] if dataset_count > 1 else [WINNER]
    return [Run(directory / name) for name in names]


def list_trial_runs(plan: Plan, state: SweepState, trial: Trial) -> list[tuple[str, int, Run]]:
    """Return the dataset's name, the seed and the run of each training of `trial`, by seed and then by dataset."""
    seeds = (plan.base_config.seed + offset for offset in range(*trial.seeds))
    return [
        (dataset_name, seed, Run(state.get_trial_directory(trial) / f"run-{number}"))
        for number, (seed, dataset_name) in enumerate(itertools.product(seeds, plan.dataset_names), 1)
    ]


def list_calls(plan: Plan, state: SweepState, trial: Trial, finish: bool = False) -> list[TrainingCall]:
    """Return a call for each of `list_trial_runs`. If `finish` is true, they score the test split."""
    configs = plan.make_run_configs(trial.settings, range(*trial.seeds))
    data_hashes = itertools.cycle(state.content["identity"][DATA_HASHES_KEY])
    title = f"{trial.rerun_of or trial.name} {format_point(trial.settings)}"
    tags = ["reference"] if REFERENCE_TRIAL in (trial.name, trial.rerun_of) else []
    calls = []
    for config, data_hash, (dataset_name, seed, run) in zip(configs, data_hashes, list_trial_runs(plan, state, trial)):
        if state.content["format"] == 1:
            config = _set_format_1_tiles(config, run, data_hash)
        feature_directory = state.feature_directory if config.train.cache_teacher else None
        suffix = f"{dataset_name} seed={seed}"
        module_configs = list_module_configs(config) if trial.shares_modules else {}
        module_calls = {}
        for name, module_config in module_configs.items():
            directory = _get_shared_directory(state, module_config, data_hash)
            module_calls[name] = TrainingCall(
                config=label_config(plan, module_config, f"{name} {suffix}", "shared-module", [dataset_name]),
                directory=directory.with_name(f"{directory.name}-{name}"),
                data_hash=data_hash,
                shared_directory=directory,
                feature_directory=feature_directory,
            )
        job_type = "rerun" if trial.rerun_of else "trial"
        call = TrainingCall(
            config=label_config(plan, config, f"{title} {suffix}", job_type, [dataset_name, *tags]),
            directory=run.directory,
            data_hash=data_hash,
            finish=finish,
            module_calls=module_calls,
            feature_directory=feature_directory,
            shared_directory=_get_shared_directory(state, config, data_hash) if plan.shares_trainings else None,
        )
        calls.append(call)
    return calls


def prepare_winner_calls(plan: Plan, state: SweepState, trial: Trial) -> list[TrainingCall]:
    """Copy the first seed's runs of `trial` to the winner's directories, and return the calls that finish them."""
    runs = list_winner_runs(plan, state.directory)
    previous_winner = state.content.get("winner", trial.name)
    if previous_winner != trial.name:  # the sweep grew; the user may have calibrated or exported those runs
        archive = create_numbered_directory(state.directory, "previous-winner")
        for directory in (run.directory for run in runs if run.exists):
            directory.rename(archive / directory.name)
        print(f"Trial {trial.name} replaces trial {previous_winner} as the winner, which is moved to {archive}.")
    state.update_content(winner=trial.name)
    calls = []
    for call, run in zip(list_calls(plan, state, trial, finish=True), runs):
        if not run.exists:
            with atomic_write(run.directory) as temporary:
                shutil.copytree(call.directory, temporary, ignore=shutil.ignore_patterns("wandb", ".*"))
        config = call.config.with_overrides({"wandb.tags": [*call.config.wandb.tags, WINNER]})
        calls.append(call.model_copy(update={"config": config, "directory": run.directory}))
    return calls


def make_best_config(plan: Plan, state: SweepState, trial: Trial) -> Config:
    """Return the config of the trial's first run, without the settings that the sweep added."""
    config = list_calls(plan, state, trial)[0].config.model_copy(update={"wandb": plan.base_config.wandb})
    return config.with_overrides({"train.validate_at": [], "train.keep_checkpoints": 2, "wandb.group": None})


def label_config(plan: Plan, config: Config, name: str, job_type: str, tags: list[str]) -> Config:
    """Return `config` with the sweep's W&B labels. The user's name is a prefix, and the user's job type wins."""
    wandb = config.wandb
    user_tags = wandb.tags or filter(None, os.environ.get("WANDB_TAGS", "").split(","))
    labels: Settings = {
        "name": f"{wandb.name} {name}" if wandb.name else name,
        "job_type": wandb.job_type or job_type,
        "tags": tuple(dict.fromkeys(tag[-MAX_TAG_LENGTH:] for tag in (*user_tags, plan.name, *tags))),
    }
    return config.model_copy(update={"wandb": wandb.model_copy(update=labels)})


def _get_shared_directory(state: SweepState, config: Config, data_hash: str) -> Path:
    digest = hashlib.sha256((get_training_key(config) + data_hash).encode())
    return state.shared_directory / digest.hexdigest()[:16]


def _set_format_1_tiles(config: Config, run: Run, data_hash: str) -> Config:
    """Give a new run of a format 1 sweep the tile grid of that sweep's earlier runs, so that they are comparable."""
    if run.exists and "tiles" not in run.state:  # one of those runs
        return config
    geometry = choose_geometry(config, open_data(config, data_hash), run_state={"format": 1})
    return config.with_overrides({"image.tiles": geometry.tiles})
