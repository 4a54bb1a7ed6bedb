"""Pretrained networks: teachers with a feature pyramid, ViT teachers, and plain ViTs."""

import math
from typing import Annotated, Any

import timm
import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from distill.models.base import Features, Size
from distill.models.layers import resize
from distill.models.weights import MAE, Backbone, WeightsFile, create_backbone, describe_error
from distill.settings import Section
from shards.errors import UserError

STRIDES = (4, 8, 16)
UNPRUNED_FAMILIES = (
    "efficientnet",
    "mobilenetv3",
    "hardcorenas",
)  # their default feature extractor also runs the later stages
SMALL_TEACHER = "resnet18.tv_in1k"


def _is_plain_vit(name: str) -> bool:
    return timm.models.is_model_in_modules(MAE.get(name, name), ("vision_transformer", "deit"))


def _require_plain_vit(name: str) -> str:
    if not _is_plain_vit(name):
        raise ValueError("must be a plain ViT from timm")
    return name


def _reject_plain_vit(name: str) -> str:
    if _is_plain_vit(name):
        raise ValueError("must have feature maps at strides 4, 8 and 16, and a plain ViT has one stride")
    return name


PyramidName = Annotated[Backbone, AfterValidator(_reject_plain_vit)]
VitName = Annotated[Backbone, AfterValidator(_require_plain_vit)]


class TeacherOptions(Section):
    teacher: PyramidName = "wide_resnet50_2.tv_in1k"
    teacher_weights: WeightsFile | None = None


class VitTeacherOptions(Section):
    teacher: VitName = "vit_small_patch14_reg4_dinov2.lvd142m"
    teacher_weights: WeightsFile | None = None


class Normalize(nn.Module):
    """Normalizes images with the mean and standard deviation of a backbone's pretraining."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(backbone.pretrained_cfg[name]).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def _get_pyramid_arguments(name: str, size: Size | None) -> dict[str, Any]:
    """Return the arguments of `timm.create_model` that give the feature maps at `STRIDES`, without the later stages."""
    arguments: dict[str, Any] = {"features_only": True}
    if size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = size
    try:
        with torch.device("meta"):
            network: Any = timm.create_model(name, **arguments)
    except Exception as error:  # timm has no common exception type for this
        raise UserError(f"model.teacher: timm gives no feature maps for {name} ({describe_error(error)}).") from None
    strides = [stage["reduction"] for stage in network.feature_info.info]
    if not set(STRIDES) <= set(strides):
        raise UserError(
            f"model.teacher: {name} has feature maps at strides {sorted(set(strides))}, not at 4, 8 and 16."
        )
    if timm.models.is_model_in_modules(name, UNPRUNED_FAMILIES):
        arguments["feature_cls"] = "getter"
    return arguments | {"out_indices": tuple(strides.index(stride) for stride in STRIDES)}


class ResNetTeacher(nn.Module):
    """Frozen features at strides 4, 8 and 16, from a ResNet or any other timm backbone that has them."""

    def __init__(self, options: TeacherOptions, pretrained: bool, size: Size | None = None) -> None:
        """`size` is needed by backbones with a fixed input size, such as Swin."""
        super().__init__()
        arguments = _get_pyramid_arguments(options.teacher, size)
        self.network = create_backbone(options.teacher, options.teacher_weights, pretrained, **arguments)
        self.normalise = Normalize(self.network)
        self.widths: list[int] = self.network.feature_info.channels()
        self.is_wide = "wide" in options.teacher
        self.is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        self.requires_grad_(False)
        if size and pretrained:
            self._check_size(options.teacher, size)

    def forward(self, images: Tensor) -> Features:
        levels = self.network(self.normalise(images))
        if self.is_channels_last:
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        height, width = images.shape[-2:]
        # Unpadded convolutions, as in Inception, give slightly smaller grids.
        grids = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in STRIDES]
        return [resize(level, grid) for level, grid in zip(levels, grids)]

    def _check_size(self, name: str, size: Size) -> None:
        try:
            self.eval()(torch.zeros(1, 3, *size))
        except (AssertionError, RuntimeError, ValueError) as error:
            cause = describe_error(error)
            raise UserError(f"image.size: the teacher {name} does not accept {size[0]} {size[1]} ({cause}).") from None


def create_vit(name: str, file: str | None, pretrained: bool, size: Size, patch_size: int) -> Any:
    """A ViT without its head, with positions and patch kernel resampled for `size` and `patch_size`."""
    vit = create_backbone(name, file, pretrained, num_classes=0)
    vit.attn_pool = vit.fc_norm = None
    vit.set_input_size(img_size=size, patch_size=(patch_size, patch_size))
    return vit


def embed_patches(vit: Any, images: Tensor) -> Tensor:
    """(B, prefix + patches, C), ready for the blocks."""
    return vit.norm_pre(vit._pos_embed(vit.patch_embed(images)))


def to_grid(tokens: Tensor, grid: Size) -> Tensor:
    """(B, h * w, C) -> (B, C, h, w)"""
    return tokens.unflatten(1, grid).permute(0, 3, 1, 2)


class VitTeacher(nn.Module):
    """The means of an early and a late group of blocks: 3-6 and 7-10 of 12. The last blocks are removed."""

    def __init__(self, options: VitTeacherOptions, size: Size, pretrained: bool, patch_size: int) -> None:
        super().__init__()
        self.vit = create_vit(options.teacher, options.teacher_weights, pretrained, size, patch_size)
        self.normalise = Normalize(self.vit)
        self.grid = size[0] // patch_size, size[1] // patch_size
        depth = len(self.vit.blocks)
        self.groups = slice(depth // 6, depth // 2), slice(depth // 2, 5 * depth // 6)
        self.vit.blocks = self.vit.blocks[: self.groups[1].stop]
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Features:
        outputs = self.vit.forward_intermediates(self.normalise(images), output_fmt="NLC", intermediates_only=True)
        return [to_grid(torch.stack(outputs[group]).mean(0), self.grid) for group in self.groups]
