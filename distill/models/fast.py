"""`fast`: a small student reconstructs DINOv2's features from a noisy copy. The teacher sees each image once."""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor, nn

from distill.models.backbones import VitTeacher, VitTeacherOptions
from distill.models.base import Features, Model, Size
from distill.models.layers import Standardize, cosine_distance, distance_map
from distill.models.registry import register

PATCH_SIZE = 16


class FastOptions(VitTeacherOptions):
    width: int = Field(384, ge=16, le=2048)
    depth: int = Field(2, ge=1, le=24)
    dropout: float = Field(0.05, ge=0, lt=1)
    hard_share: float = Field(0.3, gt=0, le=1)


class Mixer(nn.Module):
    """On (B, h, w, C): mixes neighbors, then channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.channels = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.neighbours(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return tokens + self.channels(tokens)


@register
class Fast(Model):
    name = "fast"
    Options = FastOptions
    size_multiple = map_stride = PATCH_SIZE
    defaults = {
        "image.size": (288, 288),
        "train.steps": 600,
        "train.batch_size": 8,
        "optim.lr": 3e-3,
        "optim.warmup": 0.05,
        "optim.cosine": True,
        "score.sigma": 8,
        "score.top_share": 0.01,
    }

    def __init__(self, options: FastOptions, size: Size, pretrained: bool) -> None:
        super().__init__(options, size, pretrained)
        self.teacher = teacher = VitTeacher(options, size, pretrained, PATCH_SIZE)
        channels = teacher.vit.embed_dim
        self.noise_width = teacher.grid[0] * teacher.grid[1] * channels
        self.standardise = nn.ModuleList(Standardize(channels) for _ in teacher.groups)
        mixers = (Mixer(options.width) for _ in range(options.depth))
        self.student = nn.Sequential(
            nn.Linear(channels, options.width), *mixers, nn.Linear(options.width, 2 * channels)
        )

    def prepare(self, features: Iterator[Features]) -> None:
        for standardize, batches in zip(self.standardise, zip(*features)):
            standardize.fit(torch.cat(batches))  # type: ignore[operator]

    def _reconstruct(self, targets: Features, noise: Tensor | None = None) -> tuple[Features, Features]:
        early, late = (standardize(target) for standardize, target in zip(self.standardise, targets))
        mixed = (early + late) / 2
        if noise is not None:
            mixed = mixed * (noise.view_as(mixed) >= self.options.dropout) / (1 - self.options.dropout)
        outputs = self.student(mixed).permute(0, 3, 1, 2).chunk(2, 1)
        return list(outputs), [early.permute(0, 3, 1, 2), late.permute(0, 3, 1, 2)]

    def losses(self, images: Tensor, targets: Features, noise: Tensor) -> dict[str, Tensor]:
        early, late = (cosine_distance(*pair).flatten(1) for pair in zip(*self._reconstruct(targets, noise)))
        distances = early + late
        hard_count = max(1, round(self.options.hard_share * distances.shape[1]))
        hardest = distances.topk(hard_count, sorted=False).values
        return {"loss": 0.1 * distances.mean() + 0.9 * hardest.mean(), "early": early.mean(), "late": late.mean()}

    def maps(self, images: Tensor, targets: Features) -> Tensor:
        return distance_map(*self._reconstruct(targets))
