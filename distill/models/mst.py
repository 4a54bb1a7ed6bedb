"""MST and its baseline MMR: a ViT sees part of the image and reconstructs the teacher's features of all of it."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from timm.layers import LayerNorm2d, build_sincos2d_pos_embed
from torch import Tensor, nn

from distill.models.backbones import (
    SMALL_TEACHER,
    Normalize,
    ResNetTeacher,
    TeacherOptions,
    VitName,
    create_vit,
    embed_patches,
    to_grid,
)
from distill.models.base import Features, Model, Size
from distill.models.layers import channel_mlp, conv_norm, conv_norm_relu, distance_loss, distance_map, resize
from distill.models.registry import register
from distill.models.weights import WeightsFile

PATCH_SIZE = 16


class MmrOptions(TeacherOptions):
    encoder: VitName = "facebook/vit-mae-base"
    encoder_weights: WeightsFile | None = None
    mask_ratio: float = Field(0.4, ge=0, le=0.95)


class MstOptions(MmrOptions):
    mprb: bool = True
    sca: bool = True


class MaskedEncoder(nn.Module):
    """Encodes the visible patches alone, then fills the masked positions with a learned token."""

    positions: Tensor

    def __init__(self, options: MmrOptions, size: Size, pretrained: bool) -> None:
        super().__init__()
        self.vit = create_vit(options.encoder, options.encoder_weights, pretrained, size, PATCH_SIZE)
        self.normalise = Normalize(self.vit)
        self.width: int = self.vit.embed_dim
        self.grid = size[0] // PATCH_SIZE, size[1] // PATCH_SIZE
        self.patch_count = self.grid[0] * self.grid[1]
        self.visible_count = max(1, int(self.patch_count * (1 - options.mask_ratio)))
        self.mask_token = nn.Parameter(0.02 * torch.randn(self.width))
        self.register_buffer("positions", build_sincos2d_pos_embed(list(self.grid), self.width), persistent=False)

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """The patches with the lowest `noise` stay visible. Without noise, all do."""
        prefix = self.vit.num_prefix_tokens
        tokens = embed_patches(self.vit, self.normalise(images))
        if noise is None:
            return to_grid(self.vit.norm(self.vit.blocks(tokens))[:, prefix:] + self.positions, self.grid)
        visible_indices = noise.argsort(dim=1, stable=True)[:, : self.visible_count, None].expand(-1, -1, self.width)
        tokens = torch.cat([tokens[:, :prefix], tokens[:, prefix:].gather(1, visible_indices)], 1)
        encoded = self.vit.norm(self.vit.blocks(tokens))[:, prefix:]
        mask_tokens = self.mask_token.to(encoded.dtype).expand(len(images), self.patch_count, -1)
        return to_grid(mask_tokens.scatter(1, visible_indices, encoded) + self.positions, self.grid)


class SimpleFpn(nn.Module):
    """MMR's pyramid: three independent branches from one grid."""

    def __init__(self, width: int, outputs: list[int]) -> None:
        super().__init__()
        first_doubling = [nn.ConvTranspose2d(width, width // 2, 2, 2), LayerNorm2d(width // 2), nn.GELU()]
        upsample: list[list[nn.Module]] = [
            [*first_doubling, nn.ConvTranspose2d(width // 2, width // 4, 2, 2)],
            [nn.ConvTranspose2d(width, width // 2, 2, 2)],
            [],
        ]
        self.branches = nn.ModuleList(
            nn.Sequential(
                *layers,
                nn.Conv2d(inner, output, 1, bias=False),
                LayerNorm2d(output),
                nn.Conv2d(output, output, 3, padding=1, bias=False),
                LayerNorm2d(output),
            )
            for layers, inner, output in zip(upsample, (width // 4, width // 2, width), outputs)
        )

    def forward(self, features: Tensor) -> Features:
        return [branch(features) for branch in self.branches]


class Cbam(nn.Module):
    """Channel attention, then spatial attention. It works channels-last, where timm's copies between layouts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = channel_mlp(width, min(16, width))
        self.places = conv_norm(2, 1, 7)

    def forward(self, features: Tensor) -> Tensor:
        grid = features.shape[2], features.shape[3]
        tokens = features.permute(0, 2, 3, 1).flatten(1, 2)  # (B, h * w, C)
        pooled = to_grid(torch.stack([tokens.mean(1), tokens.max(1)[0]], 1), (1, 2))
        tokens = tokens * self.channels(pooled).sum((2, 3)).sigmoid()[:, None]
        summary = to_grid(torch.stack([tokens.mean(2), tokens.max(2)[0]], 2), grid)
        return to_grid(tokens * self.places(summary).sigmoid().flatten(1)[..., None], grid)


def build_cbam_fusion(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Cbam(inputs), nn.Conv2d(inputs, outputs, 1))


def _shuffle_pixels(features: Tensor) -> Tensor:
    """Double the grid. Zero channels fill up a width that is not a multiple of 4."""
    if padding := -features.shape[1] % 4:
        features = F.pad(features, (0, 0, 0, 0, 0, padding))
    return torch.pixel_shuffle(features, 2)


class Mprb(nn.Module):
    """Eq. 1: each finer level joins a pixel shuffle of the input with one of the level before."""

    def __init__(self, width: int, outputs: list[int]) -> None:
        super().__init__()
        fine, middle, coarse = outputs
        self.first = conv_norm_relu(width, coarse, 3)
        self.lift = nn.ModuleList(
            nn.Sequential(nn.PixelShuffle(scale), conv_norm_relu(width // scale**2, output, 3))
            for scale, output in ((2, middle), (4, fine))
        )
        self.fuse = nn.ModuleList(
            [
                build_cbam_fusion(middle + math.ceil(coarse / 4), middle),
                build_cbam_fusion(fine + math.ceil(middle / 4), fine),
            ]
        )

    def forward(self, features: Tensor) -> Features:
        levels = [self.first(features)]
        for lift, fuse in zip(self.lift, self.fuse):
            levels.insert(0, fuse(torch.cat([lift(features), _shuffle_pixels(levels[0])], 1)))
        return levels


class Sca(nn.Module):
    """Eq. 2-3: reduces the grid to one position and upsamples it again, for global context."""

    def __init__(self, width: int, grid: Size) -> None:
        super().__init__()
        self.width = inner = width // 6
        self.down = nn.Sequential(
            nn.Conv2d(width, inner, 4, 2, 1), nn.GELU(), nn.Conv2d(inner, inner, (grid[0] // 2, grid[1] // 2))
        )
        self.up = nn.Sequential()
        for _ in range(5):
            doubling = nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(inner, inner, 4), nn.GELU()
            self.up.extend(nn.Sequential(*doubling, nn.Upsample(scale_factor=2, mode="bilinear")))
        self.first = conv_norm_relu(inner, inner, 3)

    def forward(self, features: Tensor) -> Features:
        height, width = features.shape[-2:]
        summary = resize(self.up(self.down(features)), (height, width)).contiguous(memory_format=torch.channels_last)
        return [*(resize(summary, (scale * height, scale * width)) for scale in (4, 2)), self.first(summary)]


@register
class Mst(Model):
    name = "mst"
    Options: ClassVar[type[MmrOptions]] = MstOptions
    size_multiple = PATCH_SIZE
    defaults = {
        "image.size": (224, 224),
        "augment.min_area": 0.7,
        "augment.flip": True,
        "optim.betas": (0.9, 0.95),
        "optim.weight_decay": 0.05,
        "optim.warmup": 0.25,
        "optim.drops": (0.6, 0.8),
    }
    presets = {
        "paper": {"image.crop": 224 / 256, "augment.bicubic": True, "data.val_fraction": 0},
        "small": {
            "model.teacher": SMALL_TEACHER,
            "model.encoder": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            "image.size": (192, 192),
            "train.steps": 500,
            "train.batch_size": 8,
        },
    }
    format_1_presets = {"paper": {"augment.bicubic": False}}

    def __init__(self, options: MmrOptions, size: Size, pretrained: bool) -> None:
        super().__init__(options, size, pretrained)
        self.teacher = teacher = ResNetTeacher(options, pretrained, size)
        self.encoder = encoder = MaskedEncoder(options, size, pretrained)
        self.noise_width = encoder.patch_count
        self.pyramid = (Mprb if getattr(options, "mprb", False) else SimpleFpn)(encoder.width, teacher.widths)
        self.sca = Sca(encoder.width, encoder.grid) if getattr(options, "sca", False) else None
        if self.sca:
            self.fuse = nn.ModuleList(build_cbam_fusion(width + self.sca.width, width) for width in teacher.widths)

    def reconstruct(self, images: Tensor, noise: Tensor | None = None) -> Features:
        features = self.encoder(images, noise)
        levels = self.pyramid(features)
        if self.sca is None:
            return levels
        return [fuse(torch.cat(pair, 1)) for fuse, pair in zip(self.fuse, zip(levels, self.sca(features)))]

    def losses(self, images: Tensor, targets: Features, noise: Tensor) -> dict[str, Tensor]:
        pairs = enumerate(zip(self.reconstruct(images, noise), targets), 1)
        terms = {f"level{level}": distance_loss([output], [target]) for level, (output, target) in pairs}
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def maps(self, images: Tensor, targets: Features) -> Tensor:
        return distance_map(self.reconstruct(images), targets)


@register
class Mmr(Mst):
    name = "mmr"
    Options = MmrOptions
