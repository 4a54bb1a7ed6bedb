"""BSDRD: a structural and a detail student that both reconstruct a frozen teacher's features."""

import math
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor, nn

from distill.models.backbones import ResNetTeacher, TeacherOptions
from distill.models.base import Features, Model, Size
from distill.models.layers import (
    channel_mlp,
    conv_norm,
    conv_norm_relu,
    cosine_similarity,
    distance_loss,
    distance_map,
    flatten_features,
    resize,
)
from distill.models.rd import (
    FORMAT_1_PRESETS,
    PAPER_PRESET,
    SMALL_PRESET,
    AlignLevels,
    Concatenation,
    Decoder,
    build_downsampler,
    build_one_class_embedding,
)
from distill.models.registry import register
from distill.models.wavelet import WaveletName, WaveletSplit
from distill.settings import Settings

EPSILON = 1e-6


class BsdrdOptions(TeacherOptions):
    format_1_values = {"asff_grid": "coarsest", "gate_reduction": "mean"}

    structural: bool = True
    detail: bool = True
    asff: bool = True
    asff_grid: Literal["finest", "coarsest"] = "finest"
    wavelet: WaveletName = "haar"
    dfcs: bool = True
    mbf: bool = True
    freqcc: bool = True
    gate_loss: Literal["balanced", "paper"] = "balanced"
    gate_reduction: Literal["sum", "mean"] = "sum"
    lambda1: NonNegativeFloat = 1.1
    lambda2: NonNegativeFloat = 0.6
    lambda3: NonNegativeFloat = 0.8

    @model_validator(mode="after")
    def _check_students(self) -> Self:
        if not (self.structural or self.detail):
            raise ValueError("structural and detail cannot both be false")
        return self


class UpsampleLevels(nn.Module):
    """Compresses the teacher's three levels to the width of the first, and upsamples them to its grid."""

    def __init__(self, teacher: ResNetTeacher) -> None:
        super().__init__()
        self.compress = nn.ModuleList(conv_norm_relu(width, teacher.widths[0], 1) for width in teacher.widths)

    def forward(self, levels: Features) -> Features:
        return [resize(compress(level), levels[0].shape[-2:]) for compress, level in zip(self.compress, levels)]


class Asff(nn.Module):
    """Adaptive spatial feature fusion: each position takes its own mixture of the three levels."""

    def __init__(self, teacher: ResNetTeacher, on_finest_grid: bool) -> None:
        super().__init__()
        width = teacher.widths[0 if on_finest_grid else 2]
        self.align = UpsampleLevels(teacher) if on_finest_grid else AlignLevels(teacher)
        self.compress = nn.ModuleList(conv_norm_relu(width, 16, 1) for _ in teacher.widths)
        self.weigh = nn.Conv2d(3 * 16, 3, 1)
        self.downsample = build_downsampler(teacher) if on_finest_grid else nn.Identity()
        self.embed = build_one_class_embedding(teacher, teacher.widths[2])

    def forward(self, levels: Features) -> Tensor:
        levels = self.align(levels)
        weights = self.weigh(torch.cat([compress(level) for compress, level in zip(self.compress, levels)], 1))
        fine, middle, coarse = (level * weight for level, weight in zip(levels, weights.softmax(1).split(1, 1)))
        return self.embed(self.downsample(fine + middle + coarse))


class Dfcs(nn.Module):
    """Dynamic frequency channel selection: a learned spatial summary decides each channel's weight."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.where = nn.Conv2d(width, 1, 1, bias=False)
        self.select = channel_mlp(width, 4)

    def forward(self, low: Tensor) -> Tensor:
        summary = (low.flatten(2) * self.where(low).flatten(2).softmax(2)).sum(2)  # (B, C)
        return low * self.select(summary[..., None, None]).sigmoid()


class MbfEnhance(nn.Module):
    """Two high bands form a channel interaction matrix, which mixes the third."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = width // 2
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, inner, 1), nn.Conv2d(inner, inner, 3, padding=1, groups=inner))
            for _ in range(3)
        )
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, bands: Features) -> Features:
        local = [branch(band) for branch, band in zip(self.branches, bands)]
        horizontal, vertical, diagonal = (band.flatten(2) for band in local)  # (B, C, h * w)
        interaction = F.normalize(horizontal, dim=2) @ F.normalize(vertical, dim=2).transpose(1, 2)
        joint = (interaction * self.temperature).softmax(2) @ diagonal
        return [*local, joint.view_as(local[0])]


class WaveletFusion(nn.Module):
    """WSFFN: splits the teacher's last level by frequency, refines both parts and gates between them."""

    def __init__(self, width: int, options: BsdrdOptions) -> None:
        super().__init__()
        self.split = WaveletSplit(options.wavelet, width)
        self.low = nn.Sequential(Dfcs(width) if options.dfcs else nn.Identity(), conv_norm(width, width, 1))
        self.enhance = MbfEnhance(width) if options.mbf else nn.Identity()
        self.high = conv_norm(4 * (width // 2) if options.mbf else 3 * width, width, 1)
        self.gate = nn.Sequential(conv_norm_relu(2 * width, width // 8, 1), nn.Conv2d(width // 8, 1, 3, padding=1))
        self.embed = conv_norm_relu(width, 2 * width, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The embedding, the fused features, the sum of both branches, and the low branch's weight."""
        approximation, *details = self.split(features)
        low, high = self.low(approximation), self.high(torch.cat(self.enhance(details), 1))
        gate = self.gate(torch.cat([low, high], 1)).float().sigmoid()
        fused = gate * low + (1 - gate) * high
        return self.embed(fused), fused, low + high, gate


def compute_frequency_correlation(fused: Tensor, branches: Tensor) -> Tensor:
    """Eq. 5-6 for each sample. By Parseval's theorem the FFTs cancel, which leaves a cosine."""
    return cosine_similarity(flatten_features(fused), flatten_features(branches))


def _compute_entropy_term(probability: Tensor) -> Tensor:
    return -probability * (probability + EPSILON).log()


def paper_gate_loss(gate: Tensor) -> Tensor:
    """Eq. 8. It is zero for a gate of 1 everywhere, which cuts off the high branch."""
    return _compute_entropy_term(gate).sum((1, 2, 3)).mean()


def balanced_gate_loss(gate: Tensor) -> Tensor:
    """Zero when each position picks one branch and each image uses both equally. A constant gate is worst."""
    mean_gate = gate.mean((1, 2, 3))
    position_entropy = (_compute_entropy_term(gate) + _compute_entropy_term(1 - gate)).mean()
    return (
        position_entropy
        + math.log(2)
        - (_compute_entropy_term(mean_gate) + _compute_entropy_term(1 - mean_gate)).mean()
    )


@register
class Bsdrd(Model):
    name = "bsdrd"
    Options = BsdrdOptions
    defaults = {"train.batch_size": 8}
    presets = {"paper": PAPER_PRESET | {"model.gate_loss": "paper"}, "small": SMALL_PRESET | {"optim.lr": 5e-3}}
    format_1_presets = FORMAT_1_PRESETS

    lambdas: Tensor

    def __init__(self, options: BsdrdOptions, size: Size, pretrained: bool) -> None:
        super().__init__(options, size, pretrained)
        self.teacher = teacher = ResNetTeacher(options, pretrained, size)
        self.students = options.structural + options.detail
        # A tensor, so that trials with other weights reuse one compiled step.
        lambdas = torch.tensor([options.lambda1, options.lambda2, options.lambda3])
        self.register_buffer("lambdas", lambdas, persistent=False)
        if options.structural:
            bottleneck = Asff(teacher, options.asff_grid == "finest") if options.asff else Concatenation(teacher)
            self.structural = nn.Sequential(bottleneck, Decoder(teacher))
        if options.detail:
            self.fusion = WaveletFusion(teacher.widths[2], options)
            self.detail = Decoder(teacher)

    def losses(self, images: Tensor, targets: Features, noise: Tensor) -> dict[str, Tensor]:
        options, terms = self.options, {}
        lambda1, lambda2, lambda3 = self.lambdas.unbind()
        loss = images.new_zeros(())
        if options.structural and "structural" not in self.frozen_modules:
            loss = terms["structural"] = distance_loss(self.structural(targets), targets)
        if options.detail:
            embedding, fused, branches, gate = self.fusion(targets[2])
            terms["detail"] = distance_loss(self.detail(embedding), targets)
            terms["gate"] = self._compute_gate_loss(gate)
            loss = loss + lambda1 * terms["detail"] + lambda3 * terms["gate"]
            if options.freqcc:
                terms["freqcc"] = -compute_frequency_correlation(fused, branches).mean()
                loss = loss + lambda2 * terms["freqcc"]
            terms |= {"gate_mean": gate.mean(), "gate_std": gate.flatten(1).std(1).mean()}
        return {"loss": loss, **terms}

    def _compute_gate_loss(self, gate: Tensor) -> Tensor:
        if self.options.gate_loss == "paper":
            return paper_gate_loss(gate)
        position_count = gate.shape[2] * gate.shape[3]  # Eq. 8 sums over positions
        return balanced_gate_loss(gate) * (position_count if self.options.gate_reduction == "sum" else 1)

    def maps(self, images: Tensor, targets: Features) -> Tensor:
        outputs = [self.structural(targets)] if self.options.structural else []
        if self.options.detail:
            outputs.append(self.detail(self.fusion(targets[2])[0]))
        return torch.cat([distance_map(output, targets) for output in outputs], 1)

    @classmethod
    def list_independent_modules(cls, options: BsdrdOptions) -> dict[str, Settings]:
        return {"structural": {"model.detail": False}} if options.structural and options.detail else {}

    @classmethod
    def unused_options(cls, options: BsdrdOptions) -> set[str]:
        unused = set() if options.structural else {"asff"}
        if not (options.structural and options.asff):
            unused.add("asff_grid")
        if not options.detail or options.gate_loss == "paper":
            unused.add("gate_reduction")
        if not options.detail:
            unused |= {"wavelet", "dfcs", "mbf", "freqcc", "gate_loss", "lambda1", "lambda2", "lambda3"}
        return unused if options.freqcc else unused | {"lambda2"}
