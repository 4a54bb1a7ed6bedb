"""Checkpoints: one safetensors file each, without the frozen teacher. The step determines all random state."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from distill import distributed
from distill.config import TrainConfig
from distill.inference.metadata import METADATA_KEY
from distill.inference.serialization import read_tensors, write_tensors
from distill.models import Model
from distill.runs import Run
from shards.errors import UserError
from shards.files import check_format

FORMAT = 1
CHECKPOINT_SECONDS = 300
STEPS_PER_SNAPSHOT = 100


class DivergenceError(UserError):
    """A loss term or a weight is not finite. `cause` is the message without the checkpoint's path."""

    def __init__(self, cause: str, checkpoint: Path | None = None) -> None:
        self.cause = f"Training diverged: {cause}. Try a lower optim.lr."
        super().__init__(f"{self.cause} The last finite state is {checkpoint}." if checkpoint else self.cause)


@dataclass
class Snapshot:
    step: int
    tensors: dict[str, Tensor]  # "model/NAME", and "SLOT/NAME" for each slot of the optimizer's state
    scaler: dict[str, Any]

    def clone(self) -> Self:
        return type(self)(self.step, {key: tensor.clone() for key, tensor in self.tensors.items()}, self.scaler)

    def is_finite(self) -> bool:
        floats = [tensor for tensor in self.tensors.values() if tensor.is_floating_point()]
        return bool(torch.nn.utils.get_total_norm(floats).isfinite())


@dataclass
class TrainingState:
    model: Model
    optimizer: torch.optim.Optimizer | None  # None for a model without gradient steps
    scaler: Any  # the gradient scaler of fp16, or None

    def take_snapshot(self, step: int) -> Snapshot:
        """Return views of the live tensors."""
        weights = self.model.state_dict()
        tensors = {f"model/{key}": tensor for key, tensor in weights.items() if not key.startswith("teacher.")}
        return Snapshot(step, tensors | self._get_optimizer_tensors(), self.scaler.state_dict() if self.scaler else {})

    def restore(self, snapshot: Snapshot) -> None:
        """Copy `snapshot` into the live tensors, in place."""
        weights = self.model.teacher.state_dict(prefix="teacher.")
        optimizer_tensors = self._get_optimizer_tensors()
        for key, tensor in snapshot.tensors.items():
            if key.startswith("model/"):
                weights[key.removeprefix("model/")] = tensor
            else:
                optimizer_tensors[key].copy_(tensor)
        self.model.load_state_dict(weights)
        if self.scaler and snapshot.scaler:
            self.scaler.load_state_dict(snapshot.scaler)

    def _get_optimizer_tensors(self) -> dict[str, Tensor]:
        state = self.optimizer.state if self.optimizer else {}
        return {
            f"{slot}/{name}": tensor
            for name, parameter in self.model.named_parameters()
            for slot, tensor in state.get(parameter, {}).items()
        }


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory`, oldest first."""
    return sorted(directory.glob("step-*.safetensors"))


def save_checkpoint(directory: Path, snapshot: Snapshot, keep_count: int) -> None:
    header = json.dumps({"format": FORMAT, "step": snapshot.step, "scaler": snapshot.scaler})
    write_tensors(directory / f"step-{snapshot.step:09d}.safetensors", snapshot.tensors, header)
    for older in list_checkpoints(directory)[:-keep_count]:
        older.unlink()


def load_checkpoint(path: Path) -> Snapshot:
    return _parse_checkpoint(path, *read_tensors(path))


def _parse_checkpoint(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Snapshot:
    header = json.loads(metadata.get(METADATA_KEY, "{}"))
    check_format(path, header.get("format"), FORMAT)
    return Snapshot(header["step"], tensors, header["scaler"])


class CheckpointManager:
    """Resumes and saves a run, and keeps a recent finite state in memory in case training diverges."""

    def __init__(self, run: Run, state: TrainingState, config: TrainConfig) -> None:
        self.run, self.state, self.config = run, state, config
        self.last_finite: Snapshot | None = None
        self.saved_at = time.monotonic()
        self.save_seconds = 0.0  # of the last save

    def resume(self) -> int | None:
        """Restore the newest intact checkpoint, and return its step. Return None if there is none."""
        path = distributed.run_on_rank_zero(self._find_intact_checkpoint)
        snapshot = load_checkpoint(path) if path else None
        if snapshot:
            self.state.restore(snapshot)
        distributed.run_on_rank_zero(lambda: self.run.truncate_logs(snapshot.step if snapshot else -1))
        return snapshot.step if snapshot else None

    def is_scheduled(self, step: int) -> bool:
        return bool(self.config.checkpoint_every and step % self.config.checkpoint_every == 0)

    def is_overdue(self) -> bool:
        return not self.config.checkpoint_every and time.monotonic() - self.saved_at > CHECKPOINT_SECONDS

    def keep_finite_state(self, step: int) -> None:
        """Copy the state at the first call and every `STEPS_PER_SNAPSHOT` steps, unless it is not finite."""
        if self.last_finite is None or step % STEPS_PER_SNAPSHOT == 0:
            snapshot = self.state.take_snapshot(step)
            if snapshot.is_finite():
                self.last_finite = snapshot.clone()

    def save(self, step: int) -> None:
        started_at = time.monotonic()
        snapshot = self.state.take_snapshot(step)
        if not snapshot.is_finite():
            raise self.save_after_divergence(f"after step {step} the weights are not finite")
        self._write(snapshot)
        self.saved_at = time.monotonic()
        self.save_seconds = self.saved_at - started_at

    def save_after_divergence(self, cause: str) -> DivergenceError:
        """Save the last finite state, and return the error to raise."""
        if self.last_finite is None:
            return DivergenceError(cause)
        self._write(self.last_finite)
        newest = distributed.run_on_rank_zero(lambda: list_checkpoints(self.run.checkpoint_directory)[-1])
        return DivergenceError(cause, newest)

    def _write(self, snapshot: Snapshot) -> None:
        directory, keep_count = self.run.checkpoint_directory, self.config.keep_checkpoints
        distributed.run_on_rank_zero(lambda: save_checkpoint(directory, snapshot, keep_count))

    def _find_intact_checkpoint(self) -> Path | None:
        """A damaged checkpoint is renamed, or it would displace intact ones from `train.keep_checkpoints`."""
        for path in reversed(list_checkpoints(self.run.checkpoint_directory)):
            try:
                content = read_tensors(path)
            except UserError as error:
                renamed = path.replace(path.with_suffix(".damaged"))
                print(f"{error} Renamed it to {renamed.name}, and resuming from an earlier step.", file=sys.stderr)
                continue
            _parse_checkpoint(path, *content)  # a newer format is an error, not damage
            return path
        return None
