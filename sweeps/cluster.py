"""Starts or joins Ray. Ray reads its settings at import, so nothing may import it before `connect`."""

import functools
import os
import secrets
import signal
import site
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment

from distill.device import get_device
from shards.errors import UserError
from sweeps.trial_environment import get_worker_variables

OBJECT_STORE_BYTES = 128 * 2**20  # trials exchange metrics, not data
NODE_TIMEOUT_SECONDS = 300
NODE_COUNT_VARIABLE = "DISTILL_RAY_NODES"  # set by sweep.sbatch
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # `ray start --head` posts once even with statistics off
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even with verbose=0
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_INIT": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_FUNCTION_THREAD_TIMEOUT_S": "90",  # a stopped trial closes its W&B run before the worker is reused
}
_LOOPBACK_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for all sweeps of the process, because Ray caches it
}


@contextmanager
def create_ray_home() -> Iterator[str]:
    """Yield a temporary directory for `prepare_daemon_start`. Ray's socket paths leave 39 bytes for its name."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 24 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as home:
        # Ray's head queries the metadata servers of three clouds unless it finds this file in HOME.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield home


@contextmanager
def prepare_daemon_start(home: str) -> Iterator[None]:
    """Processes that the block starts inherit `home` as HOME, and a signal mask that blocks `STOP_SIGNALS`.

    SLURM, systemd and `timeout` signal every process. Ray must keep running until the trials have saved.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with patch_environment(**RAY_VARIABLES, HOME=home, RAY_TMPDIR=home, PYTHONUSERBASE=site.getuserbase()):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Join the Ray cluster at `address`, or start one on loopback if it is None."""
    is_own_cluster = not address or NODE_COUNT_VARIABLE in os.environ
    runtime_env = {"env_vars": RAY_VARIABLES | get_worker_variables(include_home=is_own_cluster)}
    cluster = _join_cluster(address, runtime_env) if address else _start_local_cluster(runtime_env)
    with patch_environment(**RAY_VARIABLES), cluster:
        yield


@contextmanager
def _start_local_cluster(runtime_env: dict[str, Any]) -> Iterator[None]:
    gpu_count = torch.cuda.device_count() if get_device().type == "cuda" else 0
    if _was_ray_imported_first():
        raise UserError("Ray was imported before the sweep began, so it would listen beyond loopback. Import it later.")
    with create_ray_home() as home, patch_environment(**_LOOPBACK_VARIABLES):
        import ray

        try:
            with prepare_daemon_start(home):
                _init_ray(
                    "local",
                    runtime_env=runtime_env,
                    include_dashboard=False,
                    num_cpus=os.process_cpu_count(),
                    num_gpus=gpu_count,
                    object_store_memory=OBJECT_STORE_BYTES,
                )
            yield
        finally:
            ray.shutdown()


@functools.cache
def _was_ray_imported_first() -> bool:
    """The result is cached, so that the import by an earlier local sweep does not count."""
    return "ray" in sys.modules


@contextmanager
def _join_cluster(address: str, runtime_env: dict[str, Any]) -> Iterator[None]:
    import ray

    try:
        _init_ray(address, runtime_env=runtime_env)
        expected_count = int(os.environ.get(NODE_COUNT_VARIABLE, 1))
        deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
        while (node_count := sum(node["Alive"] for node in ray.nodes())) < expected_count:
            if time.monotonic() > deadline:
                raise UserError(f"Only {node_count} of {expected_count} nodes joined Ray at {address}.")
            time.sleep(0.5)
        yield
    finally:
        ray.shutdown()


def _init_ray(address: str, **options: Any) -> None:
    import ray

    try:
        ray.init(address, logging_level="ERROR", log_to_driver=False, **options)  # type: ignore[arg-type]
    except Exception as error:  # Ray raises this very class if its processes start too slowly
        cause = str(error).strip().partition("\n")[0] or repr(error)
        raise UserError(f"Cannot connect to Ray (address {address}): {cause}") from None
