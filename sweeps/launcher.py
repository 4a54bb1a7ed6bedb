"""A call of `train`, and the start of its ranks 1 and up under DDP. The Ray worker itself is rank 0."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from pydantic import BaseModel

from distill import distributed
from distill.config import Config
from distill.device import get_device
from distill.models import Model
from distill.runs import Run
from distill.training.checkpoint import list_checkpoints, load_checkpoint
from distill.training.train import train
from shards.errors import UserError
from sweeps.feature_cache import cache_teacher_features

RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
MONITOR_INTERVAL_SECONDS = 10


class TrainingCall(BaseModel):
    """The arguments of `train`, which every rank must share."""

    config: Config
    directory: Path
    data_hash: str
    finish: bool = False  # whether to score the test split, which no call does before the winner is fixed
    module_calls: dict[str, TrainingCall] = {}  # the training of each submodule that this one loads and freezes
    shared_directory: Path | None = None  # holds the weights of this training, for other trials
    feature_directory: Path | None = None

    def run(self, on_validation: Callable[[dict[str, Any]], None] | None = None) -> None:
        train(
            self.config,
            self.directory,
            quiet=True,
            finish=self.finish,
            on_validation=on_validation,
            data_hash=self.data_hash,
            prepare_model=self.prepare_model,
        )

    def prepare_model(self, model: Model) -> None:
        for name, call in self.module_calls.items():
            assert call.shared_directory
            load_frozen_module(model, name, Run(call.shared_directory))
        # A GPU computes features faster than a disk returns them, and a compiled step cannot read files.
        if self.feature_directory and get_device().type == "cpu" and not self.config.train.compile:
            cache_teacher_features(model, self.config.image.size, self.feature_directory)


def load_frozen_module(model: Model, name: str, run: Run) -> None:
    """Load the submodule `name` from the last checkpoint of `run`, and exclude it from training."""
    tensors, prefix = load_checkpoint(list_checkpoints(run.checkpoint_directory)[-1]).tensors, f"model/{name}."
    weights = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    model.get_submodule(name).load_state_dict(weights)
    model.freeze_module(name)


@contextmanager
def start_other_ranks(call: TrainingCall, world_size: int) -> Iterator[None]:
    """Start the processes that run `call` while the block runs it as rank 0."""
    if world_size == 1:
        yield
        return
    with tempfile.TemporaryDirectory() as name:
        rendezvous_directory = Path(name)
        (rendezvous_directory / "call.json").write_text(call.model_dump_json(), encoding="utf-8")
        workers: list[subprocess.Popen[bytes]] = []
        finished = threading.Event()
        try:
            for rank in range(1, world_size):
                workers.append(_start_worker(rendezvous_directory, rank, world_size))
            if get_device().type == "cuda":
                threading.Thread(target=_monitor_workers, args=(workers, finished), daemon=True).start()
            with patch_environment(**_get_rank_variables(0, world_size)):
                _join_process_group(rendezvous_directory, 0, world_size)
                yield
        except RuntimeError as error:
            if error_lines := (rendezvous_directory / "stderr").read_text(errors="replace").splitlines():
                raise UserError(f"{error}; another rank's error: {error_lines[-1]}") from None
            raise
        finally:
            finished.set()
            _kill_workers(workers)


def _get_rank_variables(rank: int, world_size: int) -> dict[str, object]:
    return {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "OMP_NUM_THREADS": torch.get_num_threads(),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
    }


def _start_worker(rendezvous_directory: Path, rank: int, world_size: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "sweeps.launcher", str(rendezvous_directory)]
    with patch_environment(**_get_rank_variables(rank, world_size)), (rendezvous_directory / "stderr").open("a") as log:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)


def _join_process_group(rendezvous_directory: Path, rank: int, world_size: int) -> None:
    """The store is a file, because a TCP store would listen beyond loopback."""
    store = dist.FileStore(str(rendezvous_directory / "store"), world_size)
    store.set(f"ready{rank}", "")
    store.wait([f"ready{other_rank}" for other_rank in range(world_size)], RENDEZVOUS_TIMEOUT)
    distributed.init_process_group(store=store, rank=rank, world_size=world_size)


def _monitor_workers(workers: list[subprocess.Popen[bytes]], finished: threading.Event) -> None:
    """Exit if a worker fails and rank 0 does not. Unlike gloo, NCCL keeps waiting for a dead rank."""
    while not finished.wait(MONITOR_INTERVAL_SECONDS):
        if any(worker.poll() for worker in workers) and not finished.wait(MONITOR_INTERVAL_SECONDS):
            os._exit(1)


def _kill_workers(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()
        worker.communicate()
    if process_group := dist.group.WORLD:
        process_group.abort()  # otherwise NCCL's shutdown waits for the killed ranks
        dist.destroy_process_group()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when rank 0's end of the pipe closes
    os._exit(1)


def run_worker(rendezvous_directory: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    call = TrainingCall.model_validate_json((rendezvous_directory / "call.json").read_bytes())
    _join_process_group(rendezvous_directory, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    with distributed.manage_process_group():
        call.run()


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]))
