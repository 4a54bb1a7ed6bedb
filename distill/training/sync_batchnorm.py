"""Batch norm over the batches of all ranks. Unlike `nn.SyncBatchNorm`, it runs on a CPU and makes no host read."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.functional_collectives import all_reduce

from distill.distributed import get_world_size

REDUCED_DIMS = (0, 2, 3)


class SyncBatchNorm(nn.BatchNorm2d):
    """Every rank must have the same batch size."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        count = features.numel() // self.num_features * get_world_size()
        # float64 sums round to the same float32 on any number of ranks. With float32 sums, a few ReLU inputs
        # change sign, which changes the gradient by 1e-3.
        values = features.double() if features.dtype == torch.float32 else features.float()
        sums = torch.stack([values.sum(REDUCED_DIMS), values.square().sum(REDUCED_DIMS)])
        if dist.group.WORLD is not None:
            sums = all_reduce(sums, "sum", dist.group.WORLD)
        mean, mean_square = sums / count
        variance = (mean_square - mean.square()).clamp(min=0).float()
        mean = mean.float()
        if self.track_running_stats:
            self._update_running_stats(mean, variance * count / (count - 1))
        # Centering first keeps the backward pass free of cancellation where the mean far exceeds the deviation.
        centered = features - mean[:, None, None]
        scale = (variance + self.eps).rsqrt()[:, None, None]
        if not self.affine:
            return (centered * scale).to(features.dtype)
        return torch.addcmul(self.bias[:, None, None], centered, scale * self.weight[:, None, None]).to(features.dtype)

    @torch.no_grad()
    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance, momentum)


def convert_sync_batchnorm(model: nn.Module) -> None:
    """Convert the batch norm layers that are in training mode, in place. State-dict keys do not change."""
    for layer in model.modules():
        if type(layer) is nn.BatchNorm2d and layer.training:
            layer.__class__ = SyncBatchNorm
