"""The module that maps resized pixels to scores. Evaluation, prediction and export share it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from distill.config import Config, build_model
from distill.device import configure_kernels, copy_to_device, get_batch_pixels
from distill.models import Model
from distill.transforms import preprocess
from shards.geometry import FILL_VALUE, Geometry

CHUNK_PIXELS = 8 * 392 * 392  # of the tiles of one image that the model takes at a time, which bounds its memory


def count_model_cost(config: Config) -> tuple[int, float]:
    """Return the parameter count, including the teacher's, and the floating-point operations to score one input."""
    model = build_model(config, pretrained=False).eval().requires_grad_(False)
    images = torch.zeros(1, 3, *config.image.size)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.maps(images, model.teacher(images))
    return sum(parameter.numel() for parameter in model.parameters()), counter.get_total_flops()


def _create_upsampling_matrix(input_length: int, output_length: int, sigma: float) -> Tensor:
    """Return the (output_length, input_length) matrix that upsamples one axis bilinearly, then applies a Gaussian."""
    matrix = cv2.resize(np.eye(input_length), (input_length, output_length), interpolation=cv2.INTER_LINEAR)
    return torch.tensor(gaussian_filter1d(matrix, sigma, axis=0) if sigma else matrix, dtype=torch.float32)


def _stitch_tiles(tiles: Tensor, stride: int) -> Tensor:
    """(..., tiles, side) -> (..., length), with linear blending where tiles overlap."""
    overlap = tiles.shape[-1] - stride
    if tiles.shape[-2] == 1 or not overlap:
        return tiles.flatten(-2)
    weights = (torch.arange(overlap, device=tiles.device) + 0.5) / overlap
    heads, interiors, tails = tiles[..., :overlap], tiles[..., overlap:stride], tiles[..., stride:]
    seams = tails[..., :-1, :] * (1 - weights) + heads[..., 1:, :] * weights
    blended_heads = torch.cat([heads[..., :1, :], seams], -2)
    segments = torch.cat([blended_heads, interiors], -1)
    return torch.cat([segments.flatten(-2), tails[..., -1, :]], -1)


class Scorer(nn.Module):
    """Scores are in standard deviations above the mean pixel of good validation images."""

    mean: Tensor
    std: Tensor
    rows: Tensor
    columns: Tensor
    ignored_in_canvas: Tensor | None
    ignored_in_map: Tensor | None

    def __init__(self, model: Model, geometry: Geometry, config: Config) -> None:
        super().__init__()
        self.model, self.geometry = model, geometry
        self.top_pixel_count = max(1, round(config.score.top_share * geometry.size[0] * geometry.size[1]))
        self.register_buffer("mean", torch.zeros(model.students))
        self.register_buffer("std", torch.ones(model.students))
        for name, side in zip(("rows", "columns"), geometry.size):
            matrix = _create_upsampling_matrix(side // model.map_stride, side, config.score.sigma)
            self.register_buffer(name, matrix, persistent=False)
        for name, mask in (("ignored_in_canvas", geometry.ignored), ("ignored_in_map", geometry.ignored_in_map)):
            self.register_buffer(name, None if mask is None else torch.tensor(mask), persistent=False)
        if self.ignored_in_map is not None:
            self.top_pixel_count = min(self.top_pixel_count, int((~self.ignored_in_map).sum()))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def batch_size(self) -> int:
        """The number of images in one batch on this scorer's device."""
        image_pixels = self.geometry.tile_count * math.prod(self.geometry.size)
        return max(1, get_batch_pixels(self.device) // image_pixels)

    def compute_coarse_maps(self, canvases: Tensor, group_ids: Tensor | None = None) -> Tensor:
        """uint8 (B, H, W, 3) -> (B * tiles, students, h, w)"""
        geometry = self.geometry
        if self.ignored_in_canvas is not None:
            canvases = canvases.masked_fill(self.ignored_in_canvas[..., None], FILL_VALUE)
        if geometry.tile_count == 1:
            return self._compute_tile_maps(canvases, group_ids)
        chunk_size = max(1, max(CHUNK_PIXELS, get_batch_pixels(self.device)) // math.prod(geometry.size))
        chunk_maps = []
        for indices in itertools.batched(range(geometry.tile_count), chunk_size, strict=False):
            tiles = torch.stack([canvases[:, *geometry.get_tile_slices(index)] for index in indices], 1)
            tile_ids = None if group_ids is None else group_ids[:, None].expand(-1, len(indices)).flatten()
            chunk_maps.append(self._compute_tile_maps(tiles.flatten(0, 1), tile_ids).unflatten(0, (-1, len(indices))))
        return torch.cat(chunk_maps, 1).flatten(0, 1)

    def _compute_tile_maps(self, tiles: Tensor, group_ids: Tensor | None) -> Tensor:
        images = preprocess(tiles, self.geometry)
        features = self.model.teacher(images)
        if group_ids is None:
            return self.model.maps(images, features)
        return self.model.held_out_maps(images, features, group_ids)

    def render(self, coarse_maps: Tensor) -> Tensor:
        """(B * tiles, h, w) -> (B, H, W): upsampled, smoothed and stitched."""
        maps = self.rows @ coarse_maps @ self.columns.T
        if self.geometry.tile_count == 1:
            return maps
        tiles = maps.unflatten(0, (-1, *self.geometry.tiles))  # (B, rows, columns, h, w)
        bands = _stitch_tiles(tiles.transpose(2, 3), self.geometry.stride[1])  # (B, rows, h, W)
        return _stitch_tiles(bands.permute(0, 3, 1, 2), self.geometry.stride[0]).transpose(1, 2)

    def select_scored_pixels(self, maps: Tensor) -> Tensor:
        """(B, H, W) -> (B, N), without the ignored pixels."""
        return maps.flatten(1) if self.ignored_in_map is None else maps[:, ~self.ignored_in_map]

    def forward(self, canvases: Tensor, group_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the scores, (B,), and the anomaly maps, (B, H, W). `group_ids` holds out each image's part."""
        return self.score_coarse_maps(self.compute_coarse_maps(canvases, group_ids))

    def score_coarse_maps(self, coarse_maps: Tensor) -> tuple[Tensor, Tensor]:
        # Rendering is linear, so the students' maps are normalized and summed before it, while they are small.
        normalized_maps = (coarse_maps - self.mean[:, None, None]) / self.std[:, None, None]
        maps = self.render(normalized_maps.sum(1))
        if self.ignored_in_map is not None:  # a map's minimum is never among its top pixels, or in a box
            maps = torch.where(self.ignored_in_map, maps.amin((1, 2), keepdim=True), maps)
        pixels = maps.flatten(1)
        if self.top_pixel_count == 1:
            return pixels.amax(1), maps
        return pixels.topk(self.top_pixel_count, sorted=False)[0].mean(1), maps

    @contextmanager
    def inference(self) -> Iterator[None]:
        self.eval()
        # TF32 would make a threshold depend on the device that calibrated it.
        with torch.inference_mode(), configure_kernels(allow_tf32=False, autotune=False):
            yield

    def upload(self, canvases: np.ndarray) -> Tensor:
        return copy_to_device(torch.tensor(canvases), self.device)

    def score_on_device(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        """Queue the scoring of uint8 (B, H, W, 3) `canvases`, without waiting for the device."""
        with self.inference():
            return self(self.upload(canvases))

    def score(self, canvases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, maps = self.score_on_device(canvases)
        return scores.cpu().numpy(), maps.cpu().numpy()
