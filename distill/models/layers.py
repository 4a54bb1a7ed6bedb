"""Layers and distances that several models use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.models.base import Features


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def conv_norm_relu(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return conv_norm(inputs, outputs, kernel, stride).append(nn.ReLU(inplace=True))


def channel_mlp(width: int, reduction: int) -> nn.Sequential:
    """Convolutions, because a Linear on a few pooled rows rounds differently for each batch size."""
    return nn.Sequential(nn.Conv2d(width, width // reduction, 1), nn.GELU(), nn.Conv2d(width // reduction, width, 1))


def resize(features: Tensor, size: tuple[int, ...]) -> Tensor:
    return features if features.shape[-2:] == size else F.interpolate(features, size, mode="bilinear")


def cosine_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine over dimension 1, in float32."""
    return F.cosine_similarity(first.float(), second.float())


def cosine_distance(output: Tensor, target: Tensor) -> Tensor:
    """Return one minus the cosine over dimension 1. `target` gets no gradient."""
    return 1 - cosine_similarity(output, target.detach())


def flatten_features(features: Tensor) -> Tensor:
    """(B, C, h, w) -> (B, h * w * C), which is a view of channels-last features."""
    return features.permute(0, 2, 3, 1).flatten(1)


def distance_loss(outputs: Features, targets: Features) -> Tensor:
    """Return the cosine distance of each position, averaged within a level and summed over levels."""
    return torch.stack([cosine_distance(output, target).mean() for output, target in zip(outputs, targets)]).sum()


def distance_map(outputs: Features, targets: Features) -> Tensor:
    """Return the cosine distances summed on the finest grid, (B, 1, h, w)."""
    finest, *coarser = (cosine_distance(output, target)[:, None] for output, target in zip(outputs, targets))
    return sum((resize(level, finest.shape[-2:]) for level in coarser), finest)


class Standardize(nn.Module):
    """Scales each channel to zero mean and unit variance, so that a few large channels do not dominate a distance."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        std, mean = torch.std_mean(features.float(), (0, 2, 3))
        self.mean.copy_(mean)
        self.scale.copy_(1 / (std + 1e-6))

    def forward(self, features: Tensor) -> Tensor:
        """(B, C, h, w) -> (B, h, w, C)"""
        return (features.permute(0, 2, 3, 1) - self.mean) * self.scale
