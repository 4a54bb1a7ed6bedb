"""Collective operations. Each also works without a process group, with `world_size` 1."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distill.device import get_device
from shards.errors import UserError

TIMEOUT_VARIABLE = "DISTILL_COLLECTIVE_TIMEOUT"
# NCCL takes up to one more minute to abort, so a hung rank ends the job within 10 minutes.
COLLECTIVE_TIMEOUT = timedelta(minutes=8)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_collective_timeout() -> timedelta:
    seconds = os.environ.get(TIMEOUT_VARIABLE)
    if not seconds:
        return COLLECTIVE_TIMEOUT
    if not re.fullmatch(r"[1-9][0-9]{0,8}", seconds):
        raise UserError(f"{TIMEOUT_VARIABLE} must be a positive whole number of seconds (got '{seconds}').")
    return timedelta(seconds=int(seconds))


def init_process_group(**rendezvous: Any) -> None:
    """Join the default process group, through the launcher's variables unless `rendezvous` gives a store."""
    device = get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=get_collective_timeout(), device_id=device, **rendezvous)
    else:
        dist.init_process_group("gloo", timeout=get_collective_timeout(), **rendezvous)


def all_gather_objects[Value](value: Value) -> list[Value]:
    """Return the `value` of every rank, in rank order."""
    values: list[Any] = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over all ranks, in place."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


def all_reduce_any(flags: list[bool], device: torch.device) -> list[bool]:
    """Return the OR of each of `flags` over all ranks."""
    if get_world_size() == 1:
        return flags
    counts = all_reduce_sum(torch.tensor(flags, dtype=torch.int32, device=device))
    return (counts > 0).tolist()


def run_on_rank_zero[Value](function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0. Every rank gets its result, or its `UserError` or `OSError`."""
    result: tuple[Any, Exception | None] = None, None
    if get_rank() == 0:
        try:
            result = function(), None
        except (UserError, OSError) as error:
            result = None, error
    value, failure = all_gather_objects(result)[0]
    if failure:
        raise failure
    return value


@contextmanager
def manage_process_group() -> Iterator[None]:
    """Destroy the process group on exit, and raise `UserError` if a collective loses a rank."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError for a closed connection or a timeout.
        if get_world_size() > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise UserError(
                f"Another rank exited, or did not answer within {get_collective_timeout().total_seconds():.0f} s "
                f"({TIMEOUT_VARIABLE}). See that rank's own error. Cause: {str(error)[:200]}"
            ) from None
        raise
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
