"""The software and the times that run.json records."""

import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from distill import distributed
from distill.runs import Run

PACKAGES = ("distill-ad", "torch", "timm", "accelerate", "numpy", "pillow")
SOURCE_ROOT = Path(__file__).parents[2]


def get_timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@cache
def get_commit() -> str | None:
    """Return the commit of this package's checkout, with `-dirty` if files differ. An installed copy has none."""
    if not (SOURCE_ROOT / ".git").exists():
        return None
    command = ["git", "-C", str(SOURCE_ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except OSError, subprocess.SubprocessError:  # compute nodes may lack git
        return None


def get_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # a checkout on PYTHONPATH
        return None


def get_software() -> dict[str, Any]:
    versions = {"python": platform.python_version(), **{name: get_version(name) for name in PACKAGES}}
    return {"versions": versions | {"cuda": torch.version.cuda}, "commit": get_commit()}


@contextmanager
def record_attempt(run: Run, device: torch.device) -> Iterator[None]:
    """Record the block as one attempt at the locked `run`. A killed attempt keeps no duration."""
    if distributed.get_rank() != 0:
        yield
        return
    state, start_time = run.state, time.monotonic()
    earlier_attempts = state.get("attempts", [])
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    attempt = {"started_at": get_timestamp(), "seconds": None, "device": device_name, **get_software()}
    started_at = state.get("started_at", attempt["started_at"])
    run.update_state(**get_software(), started_at=started_at, finished_at=None, attempts=[*earlier_attempts, attempt])
    try:
        yield
    finally:
        attempts = [*earlier_attempts, attempt | {"seconds": round(time.monotonic() - start_time, 2)}]
        with suppress(OSError):  # a full disk must not hide the block's error
            run.update_state(
                finished_at=get_timestamp() if run.is_finished else None,
                seconds=round(sum(each["seconds"] or 0 for each in attempts), 2),
                attempts=attempts,
            )
