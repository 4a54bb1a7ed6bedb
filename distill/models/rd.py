"""Reverse distillation (RD4AD), whose bottleneck and decoder BSDRD also uses."""

import torch
from torch import Tensor, nn

from distill.models.backbones import SMALL_TEACHER, ResNetTeacher, TeacherOptions
from distill.models.base import Features, Model, Size
from distill.models.layers import conv_norm, conv_norm_relu, cosine_distance, distance_map, flatten_features
from distill.models.registry import register
from distill.settings import Settings

PAPER_PRESET: Settings = {"image.tiles": (1, 1), "data.val_fraction": 0}  # both papers resize an image to a square
FORMAT_1_PRESETS = {"paper": {"image.tiles": None}}
SMALL_PRESET = {"model.teacher": SMALL_TEACHER, "image.size": (192, 192), "train.steps": 500, "train.batch_size": 8}
SMALL_PRESET |= {"optim.warmup": 0.05, "optim.cosine": True, "augment.flip": True, "augment.min_area": 0.7}


def _has_bottlenecks(teacher: ResNetTeacher) -> bool:
    return teacher.widths[0] >= 256


def _build_resampler(inputs: int, outputs: int, kernel: int, scale: float) -> nn.Sequential:
    if scale == 2:
        return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 2, 2, bias=False), nn.BatchNorm2d(outputs))
    return conv_norm(inputs, outputs, kernel, round(1 / scale))


class Residual(nn.Module):
    """A block of the teacher's kind that halves, keeps or doubles the grid."""

    def __init__(self, teacher: ResNetTeacher, inputs: int, outputs: int, scale: float = 1) -> None:
        super().__init__()
        if _has_bottlenecks(teacher):
            inner = outputs // (2 if teacher.is_wide else 4)
            layers = [conv_norm_relu(inputs, inner, 1), _build_resampler(inner, inner, 3, scale)]
            last = conv_norm(inner, outputs, 1)
        else:
            layers, last = [_build_resampler(inputs, outputs, 3, scale)], conv_norm(outputs, outputs, 3)
        self.body = nn.Sequential(*layers, nn.ReLU(inplace=True), last)
        self.shortcut = nn.Identity() if scale == 1 else _build_resampler(inputs, outputs, 1, scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features).add_(self.shortcut(features)).relu_()


def _build_stage(teacher: ResNetTeacher, inputs: int, outputs: int, scale: float, depth: int) -> nn.Sequential:
    block_count = depth if _has_bottlenecks(teacher) else 2
    stage = nn.Sequential(Residual(teacher, inputs, outputs, scale))
    return stage.extend(Residual(teacher, outputs, outputs) for _ in range(block_count - 1))


def build_one_class_embedding(teacher: ResNetTeacher, inputs: int) -> nn.Sequential:
    """OCE: a ResNet's fourth stage."""
    return _build_stage(teacher, inputs, 2 * teacher.widths[2], 0.5, 3)


def build_downsampler(teacher: ResNetTeacher) -> nn.Sequential:
    """From the grid and width of the teacher's first level to those of its last."""
    fine, middle, coarse = teacher.widths
    return nn.Sequential(conv_norm_relu(fine, middle, 3, 2), conv_norm_relu(middle, coarse, 3, 2))


class AlignLevels(nn.Module):
    """Brings the teacher's three levels to the grid and width of the last."""

    def __init__(self, teacher: ResNetTeacher) -> None:
        super().__init__()
        _, middle, coarse = teacher.widths
        self.fine = build_downsampler(teacher)
        self.middle = conv_norm_relu(middle, coarse, 3, 2)

    def forward(self, levels: Features) -> Features:
        return [self.fine(levels[0]), self.middle(levels[1]), levels[2]]


class Concatenation(AlignLevels):
    """RD4AD's multi-scale fusion."""

    def __init__(self, teacher: ResNetTeacher) -> None:
        super().__init__(teacher)
        self.embed = build_one_class_embedding(teacher, 3 * teacher.widths[2])

    def forward(self, levels: Features) -> Tensor:  # type: ignore[override]
        return self.embed(torch.cat(super().forward(levels), 1))


class Decoder(nn.Module):
    """The teacher in reverse: an embedding at stride 32 -> levels at strides 4, 8 and 16."""

    def __init__(self, teacher: ResNetTeacher) -> None:
        super().__init__()
        widths = [2 * teacher.widths[2], *reversed(teacher.widths)]
        self.stages = nn.ModuleList(
            _build_stage(teacher, inputs, outputs, 2, depth)
            for inputs, outputs, depth in zip(widths, widths[1:], (3, 4, 6))
        )

    def forward(self, features: Tensor) -> Features:
        levels: Features = []
        for stage in self.stages:
            features = stage(features)
            levels.insert(0, features)
        return levels


@register
class ReverseDistillation(Model):
    name = "rd"
    Options = TeacherOptions
    defaults = {"optim.lr": 5e-3, "optim.betas": (0.5, 0.999)}
    presets = {"paper": PAPER_PRESET, "small": SMALL_PRESET}
    format_1_presets = FORMAT_1_PRESETS

    def __init__(self, options: TeacherOptions, size: Size, pretrained: bool) -> None:
        super().__init__(options, size, pretrained)
        self.teacher = teacher = ResNetTeacher(options, pretrained, size)
        self.student = nn.Sequential(Concatenation(teacher), Decoder(teacher))

    def losses(self, images: Tensor, targets: Features, noise: Tensor) -> dict[str, Tensor]:
        terms = {}
        for level, (output, target) in enumerate(zip(self.student(targets), targets), 1):
            terms[f"level{level}"] = cosine_distance(flatten_features(output), flatten_features(target)).mean()
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def maps(self, images: Tensor, targets: Features) -> Tensor:
        return distance_map(self.student(targets), targets)
