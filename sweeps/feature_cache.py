"""A disk cache of the teacher's features by input batch, which the CPU trials of a sweep share."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from distill.inference.serialization import read_tensors, write_tensors
from distill.models import Model
from distill.models.base import Features, Size
from shards.cache_limit import get_available_bytes

MAX_CACHE_BYTES = 8 * 2**30


def hash_tensors(tensors: list[Tensor], prefix: str) -> str:
    digest = hashlib.sha256(prefix.encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}{tensor.stride()}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class FeatureCache:
    """Trials with one seed draw the same batches and augmentations, and all validate on the same images."""

    def __init__(self, directory: Path, compute_features: Callable[[Tensor], Features], size: Size) -> None:
        self.directory, self.compute_features = directory, compute_features
        directory.mkdir(parents=True, exist_ok=True)
        # The output for a fixed input identifies the teacher, whichever options built it.
        probe = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
        self.teacher_hash = hash_tensors(compute_features(probe), "")
        used_bytes = sum(path.stat().st_size for path in directory.glob("[!.]*.safetensors"))
        self.free_bytes = min(MAX_CACHE_BYTES, get_available_bytes(directory)) - used_bytes

    def __call__(self, images: Tensor) -> Features:
        key = hash_tensors([images], f"{self.teacher_hash}{torch.is_autocast_enabled('cpu')}")
        path = self.directory / f"{key}.safetensors"
        if path.exists():
            levels, _ = read_tensors(path)
        else:
            features = enumerate(self.compute_features(images))
            levels = {str(index): level.permute(0, 2, 3, 1).contiguous() for index, level in features}
            self.free_bytes -= sum(level.nbytes for level in levels.values())
            if self.free_bytes > 0:
                write_tensors(path, levels, "")
        return [levels[str(index)].permute(0, 3, 1, 2) for index in range(len(levels))]


def cache_teacher_features(model: Model, size: Size, directory: Path) -> None:
    """Make the model's teacher, on a CPU, read its features from `directory`, and store new ones there."""
    model.teacher.forward = FeatureCache(directory, model.teacher.eval().forward, size)  # type: ignore[assignment]
