"""Creation of the `Accelerator` and the process group, and compilation of the training step."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.accelerator import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils.dataclasses import AutocastKwargs, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import nn

from distill import distributed
from distill.config import TrainConfig
from distill.device import choose_precision, get_device
from shards.cache import get_cache_directory
from shards.errors import UserError

COMPILE_FROM_STEPS = 10_000
COMPILE_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def create_accelerator(config: TrainConfig) -> Accelerator:
    precision = choose_precision(config.precision)
    if {"LOCAL_RANK", "MASTER_PORT"} <= os.environ.keys() and not dist.is_initialized():
        distributed.init_process_group()  # Accelerate cannot pass `device_id`
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other name for it
    AcceleratorState._reset_state(reset_partial_state=True)  # the state is process-wide, and sweeps reuse workers
    GradientState._reset_state()
    return Accelerator(
        cpu=get_device().type == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[
            AutocastKwargs(cache_enabled=False),  # a CUDA graph must not capture cached casts of the weights
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
            InitProcessGroupKwargs(timeout=distributed.get_collective_timeout()),
        ],
    )


@contextmanager
def open_accelerator(config: TrainConfig) -> Iterator[Accelerator]:
    """Yield an `Accelerator`. On a GPU the block runs on its own stream, since the default one cannot be captured."""
    accelerator = create_accelerator(config)
    stream = torch.cuda.Stream(accelerator.device) if accelerator.device.type == "cuda" else None
    try:
        with torch.cuda.stream(stream):
            yield accelerator
    finally:
        accelerator.free_memory()


def check_batch_size(config: TrainConfig, process_count: int) -> None:
    divisor = process_count * config.accumulate
    if remainder := config.batch_size % divisor:
        lower = config.batch_size - remainder
        nearest = " or ".join(str(size) for size in (lower, lower + divisor) if size)
        raise UserError(
            f"train.batch_size {config.batch_size} is not divisible by {process_count} processes x "
            f"{config.accumulate} accumulation steps. Use --batch-size {nearest}."
        )


def should_compile(config: TrainConfig, device: torch.device, step_count: int) -> bool:
    if config.compile is not None:
        return config.compile
    has_c_compiler = shutil.which(os.environ.get("CC", "gcc")) is not None  # Triton builds its launchers with it
    return device.type == "cuda" and step_count >= COMPILE_FROM_STEPS and has_c_compiler


def compile_module(module: nn.Module) -> None:
    """Compile `module` in place, with a kernel cache that trials and jobs share unless the user chose one."""
    torch_default = str(Path(tempfile.gettempdir(), "torchinductor_"))  # importing torch sets the variable to this
    if os.environ.get(COMPILE_CACHE_VARIABLE, torch_default).startswith(torch_default):
        # The cache holds code, so it is private to the user also where a group shares DISTILL_CACHE.
        directory = get_cache_directory() / f"compiled-{os.getuid()}"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if directory.stat().st_uid != os.getuid():
            raise UserError(f"{directory}: belongs to another user. Set {COMPILE_CACHE_VARIABLE} to a private path.")
        os.environ[COMPILE_CACHE_VARIABLE] = str(directory)
    module.compile(dynamic=False)
