"""Selection of the device and the precision, and the settings that depend on them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shards.errors import UserError
from shards.geometry import BATCH_PIXELS

# Scoring needs up to 1 KiB for each input pixel, so a batch takes at most 1/16 of the GPU's memory.
GPU_BYTES_PER_BATCH_PIXEL = 16 * 1024


def get_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none or `ACCELERATE_USE_CPU` is set."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        local_rank = max(0, int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    if allocated_count := int(os.environ.get("SLURM_GPUS_ON_NODE") or 0):
        raise UserError(
            f"SLURM allocated {allocated_count} GPUs on this node, but PyTorch {torch.__version__} cannot use any "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}). Check the driver with `nvidia-smi`, "
            "or set ACCELERATE_USE_CPU=true to run on the CPU."
        )
    return torch.device("cpu")


def choose_precision(requested: str) -> str:
    """Resolve `train.precision` to bf16, fp16 or fp32 for this process's device."""
    is_cuda = get_device().type == "cuda"
    if requested == "fp16" and not is_cuda:
        raise UserError("train.precision: fp16 needs a GPU. Use auto, bf16 or fp32.")
    if requested != "auto":
        return requested
    if is_cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16", False) else "fp32"


def get_batch_pixels(device: torch.device) -> int:
    """Return the number of input pixels in one batch without gradients on `device`."""
    if device.type != "cuda":
        return BATCH_PIXELS
    return torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_BATCH_PIXEL


@contextmanager
def configure_kernels(allow_tf32: bool, autotune: bool) -> Iterator[None]:
    """Set the process-wide TF32 and cuDNN benchmark flags, and restore them on exit."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = allow_tf32, allow_tf32, autotune
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = previous


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to `device` without waiting for the device's queued work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
