"""The optimizer, and a learning rate that is a function of the step."""

import math
import warnings

import torch
from timm.optim import param_groups_weight_decay
from torch import nn

from distill.config import OptimConfig

DROP_FACTOR = 0.1


def build_optimizer(model: nn.Module, config: OptimConfig, device: torch.device) -> torch.optim.Optimizer:
    """Return AdamW without decay of biases and norms. Its learning rate and state are tensors on `device`."""
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")  # at plain steps
    groups = param_groups_weight_decay(model, config.weight_decay)
    learning_rate = torch.tensor(config.lr, device=device)
    optimizer = torch.optim.AdamW(groups, learning_rate, config.betas, fused=True, capturable=device.type == "cuda")
    # Allocated now, so that a snapshot of any step restores in place, at the addresses that a CUDA graph holds.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return optimizer


def get_learning_rate(config: OptimConfig, step: int, step_count: int) -> float:
    """Return the learning rate of the update after `step` finished updates."""
    warmup = min(1.0, (step + 1) / (config.warmup * step_count)) if config.warmup else 1.0
    cosine = 0.5 + 0.5 * math.cos(math.pi * step / step_count) if config.cosine else 1.0
    drop_count = sum(step >= fraction * step_count for fraction in config.drops)
    return config.lr * warmup * cosine * DROP_FACTOR**drop_count
