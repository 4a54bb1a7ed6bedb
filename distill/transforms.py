"""Conversion of uint8 tiles to network inputs, on the device that holds them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shards.geometry import Geometry

AUGMENT_NOISE_WIDTH = 6
MAX_ASPECT_RATIO = 4 / 3


def preprocess(pixels: Tensor, geometry: Geometry, augment: Callable[..., Tensor] | None = None) -> Tensor:
    """uint8 (B, H, W, 3) -> float (B, 3, h, w) from 0 to 1, center-cropped to `geometry.size`."""
    images = pixels.permute(0, 3, 1, 2).float() / 255  # channels-last in memory
    if augment:
        with torch.autocast(pixels.device.type, enabled=False):  # half precision would shift the sampling grid
            images = augment(images, size=geometry.size)
    height, width = geometry.size
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    return images[..., top : top + height, left : left + width]


def augment_images(
    images: Tensor,
    noise: Tensor,
    size: tuple[int, int],
    min_area: float,
    flip: bool,
    exposure: float,
    bicubic: bool,
    replace_center_crop: bool,
) -> Tensor:
    """Apply a random resized crop, flip and exposure gain. `noise` is uniform, (B, AUGMENT_NOISE_WIDTH).

    With `replace_center_crop`, the crop is resized to `size`, so that no center crop follows.
    """
    if min_area < 1 or flip or replace_center_crop:
        transforms = _sample_crop_transforms(noise[:, :-1], min_area, flip)
        shape = [*images.shape[:2], *(size if replace_center_crop else images.shape[2:])]
        grid = F.affine_grid(transforms, shape, align_corners=False)
        images = F.grid_sample(images, grid, "bicubic" if bicubic else "bilinear", "border", align_corners=False)
        if bicubic:  # it overshoots at edges
            images = images.clamp(0, 1)
    if exposure:
        gains = (1 + exposure) ** (2 * noise[:, -1] - 1)
        images = (images * gains[:, None, None, None]).clamp(max=1)
    return images


def _sample_crop_transforms(noise: Tensor, min_area: float, flip: bool) -> Tensor:
    """Return affine matrices, (B, 2, 3), from output to input coordinates."""
    area_noise, aspect_noise, x_noise, y_noise, flip_noise = noise.unbind(1)
    area = min_area + (1 - min_area) * area_noise
    aspect_ratio = MAX_ASPECT_RATIO ** (2 * aspect_noise - 1) if min_area < 1 else 1.0
    width = (area * aspect_ratio).sqrt().clamp(max=1)
    height = (area / aspect_ratio).sqrt().clamp(max=1)
    x_scale = torch.where(flip_noise < 0.5, -width, width) if flip else width
    x_offset = (1 - width) * (2 * x_noise - 1)
    y_offset = (1 - height) * (2 * y_noise - 1)
    zero = torch.zeros_like(area)
    return torch.stack([x_scale, zero, x_offset, zero, height, y_offset], 1).view(-1, 2, 3)
