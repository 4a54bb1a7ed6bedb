"""Trainings that several trials share: independent submodules, and models that differ only in their scoring."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from distill.runs import Run
from distill.training.checkpoint import list_checkpoints, load_checkpoint, save_checkpoint
from shards.files import atomic_write, remove_path
from shards.locks import lock_file
from sweeps.launcher import TrainingCall


def train_shared_modules(calls: list[TrainingCall], run_call: Callable[[TrainingCall], None]) -> None:
    """Train each missing submodule of `calls`. The first pass skips those that another trial is training."""
    module_calls = [module_call for call in calls for module_call in call.module_calls.values()]
    for blocking in (False, True):
        for call in module_calls:
            assert call.shared_directory
            with _lock_training(call.shared_directory, blocking) as is_locked:
                if is_locked and not call.shared_directory.exists():
                    run_call(call)
                    _publish_training(Run(call.directory), call.shared_directory)
                    remove_path(Run(call.directory).checkpoint_directory)


@contextmanager
def share_training(call: TrainingCall) -> Iterator[None]:
    """Give the run of `call` the weights of an equal training, or publish those that the block trains."""
    run, directory = Run(call.directory), call.shared_directory
    if directory and not directory.exists() and not call.finish:
        with _lock_training(directory):
            if not directory.exists():
                yield
                _publish_training(run, directory)
                return
    if directory and directory.exists() and not run.is_finished and not list_checkpoints(run.checkpoint_directory):
        _copy_training(Run(directory), run)
    yield


@contextmanager
def _lock_training(directory: Path, blocking: bool = True) -> Iterator[bool]:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with lock_file(directory.with_name(f".{directory.name}.lock"), blocking=blocking) as is_locked:
        yield is_locked


def _publish_training(run: Run, directory: Path) -> None:
    """Copy the run's state, its losses and its last checkpoint, without the optimizer's state."""
    snapshot = load_checkpoint(list_checkpoints(run.checkpoint_directory)[-1])
    weights = {key: tensor for key, tensor in snapshot.tensors.items() if key.startswith("model/")}
    with atomic_write(directory) as temporary:
        save_checkpoint(Run(temporary).checkpoint_directory, replace(snapshot, tensors=weights), keep_count=1)
        shutil.copy(run.state_file, temporary)
        if run.log_file.exists():  # a model without gradient steps logs no losses
            shutil.copy(run.log_file, temporary)


def _copy_training(source: Run, run: Run) -> None:
    if not run.exists:
        run.update_state(**source.state | {"wandb_id": uuid.uuid4().hex[:12]})
    if source.log_file.exists():
        shutil.copy(source.log_file, run.log_file)
    remove_path(run.checkpoint_directory)
    with atomic_write(run.checkpoint_directory) as temporary:
        shutil.copytree(source.checkpoint_directory, temporary)
