"""`memory`: a patch's score is its distance to the nearest patches of good parts. It takes no gradient step."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from distill.models.backbones import VitTeacher, VitTeacherOptions
from distill.models.base import FeatureLoader, Features, Model, Size
from distill.models.defect_head import DefectHead
from distill.models.holdout import Holdout, measure_deviations
from distill.models.layers import Standardize
from distill.models.registry import register

PATCH_SIZE = 14
TARGET_BRIGHTNESS, MIN_BRIGHTNESS = 0.45, 0.05
KEY_WIDTH = 160
CANDIDATE_COUNT = 8
SAMPLE_SIZE = 16_000
RANDOM_DIVISOR = 6  # a sixth of the bank is random
GROUP, IMAGE = 0, 1  # the columns of `ids`
MAX_RADIUS_QUANTILE = 0.9  # a mislabeled defect has a large radius, which would hide similar defects
# Rare good parts also score high, and dropping those near the lower limit causes more errors than it prevents.
SUSPECT_DEVIATIONS, DROP_DEVIATIONS = 2.0, 3.5
CHUNK_SIZE = 512
HOLDOUT_BIAS = 1e9
LAYOUT_TILE_COUNT, LAYOUT_WIDTH, CELL_SIZE = 128, 64, 2
LAYOUT_QUANTILE, LAYOUT_ONSET, LAYOUT_SLOPE = 0.95, 1.1, 1.5


class MemoryOptions(VitTeacherOptions):
    bank_size: int = Field(16_000, ge=64, le=200_000)
    neighbor_count: int = Field(3, ge=1, le=CANDIDATE_COUNT)
    radius_weight: float = Field(0.5, ge=0, le=1)
    layout: bool = True
    drop_outliers: bool = True


class ExposureInvariantTeacher(VitTeacher):
    def forward(self, images: Tensor) -> Features:
        brightness = images.mean((1, 2, 3), keepdim=True).clamp(min=MIN_BRIGHTNESS)
        return super().forward(images * (TARGET_BRIGHTNESS / brightness))


def _find_nearest(queries: Tensor, keys: Tensor, bias: Tensor | float, count: int) -> Tensor:
    """Return the indices of the nearest rows of `keys`. `bias` is added to half of each squared distance."""
    return (queries @ keys.mT - (keys.square().sum(-1).unsqueeze(-2) / 2 + bias)).topk(count).indices


def _get_holdout_bias(group_ids: Tensor | None, stored_group_ids: Tensor) -> Tensor | float:
    return 0.0 if group_ids is None else (group_ids[..., None] == stored_group_ids) * HOLDOUT_BIAS


class Bank(nn.Module):
    """Standardized patches. The search runs on their keys, which are their first principal components."""

    BUFFERS = ("patches", "keys", "radii", "ids")
    patches: Tensor
    keys: Tensor
    radii: Tensor  # the mean distance to the nearest patches of other parts
    ids: Tensor  # (N, 2): the part and the image of each patch
    components: Tensor

    def __init__(self, options: MemoryOptions, width: int) -> None:
        super().__init__()
        self.options, size = options, options.bank_size
        self.register_buffer("components", torch.eye(width)[:, :KEY_WIDTH].clone())
        self.register_buffer("patches", torch.zeros(size, width, dtype=torch.float16))
        self.register_buffer("keys", torch.zeros(size, self.components.shape[1]))
        self.register_buffer("radii", torch.zeros(size))
        self.register_buffer("ids", torch.zeros(size, 2, dtype=torch.int64))

    def keep_rows(self, rows: Tensor | slice) -> None:
        for name in self.BUFFERS:
            setattr(self, name, self.get_buffer(name)[rows])

    def append(self, patches: Tensor, ids: Tensor, radius: float = 0.0) -> None:
        additions = patches.half(), patches @ self.components, patches.new_full((len(patches),), radius), ids
        for name, rows in zip(self.BUFFERS, additions):
            setattr(self, name, torch.cat([self.get_buffer(name), rows]))

    def fit_radii(self) -> None:
        chunks = zip(self.patches.split(CHUNK_SIZE), self.ids[:, GROUP].split(CHUNK_SIZE))
        self.radii = torch.zeros_like(self.radii)
        radii = torch.cat([self.measure(patches.float(), group_ids)[0] for patches, group_ids in chunks])
        self.radii = radii.clamp(max=radii.quantile(MAX_RADIUS_QUANTILE))

    def measure(self, patches: Tensor, group_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the scores of `patches`, (..., C), and their neighbors' indices. `group_ids` broadcasts to (...)."""
        bias = _get_holdout_bias(group_ids, self.ids[:, GROUP])
        candidates = _find_nearest(patches @ self.components, self.keys, bias, min(CANDIDATE_COUNT, len(self.keys)))
        distances = torch.linalg.vector_norm(
            patches.unsqueeze(-2) - F.embedding(candidates, self.patches).float(), dim=-1
        )
        # Good patches are sparse around some neighbors, so the same distance means less there.
        scores = distances - self.options.radius_weight * self.radii[candidates]
        nearest = scores.topk(self.options.neighbor_count, largest=False)
        return nearest.values.mean(-1), candidates.gather(-1, nearest.indices)


class Layout(nn.Module):
    """Compares each cell of 2x2 patches with good tiles at the same position, which reveals a missing component."""

    BUFFERS = ("cells", "ids")
    cells: Tensor  # (positions, tiles, LAYOUT_WIDTH)
    ids: Tensor
    limit: Tensor  # of the distances of good tiles
    scale: Tensor

    def __init__(self, grid: Size) -> None:
        super().__init__()
        self.grid = grid
        cells = self.pool(torch.zeros(1, grid[0] * grid[1], LAYOUT_WIDTH))
        self.register_buffer("cells", cells)
        self.register_buffer("ids", torch.zeros(1, 2, dtype=torch.int64))
        self.register_buffer("limit", torch.ones(()))
        self.register_buffer("scale", torch.zeros(()))

    def pool(self, keys: Tensor) -> Tensor:
        """(B, h * w, K) -> (positions, B, LAYOUT_WIDTH)"""
        grid = keys[..., :LAYOUT_WIDTH].mT.unflatten(2, self.grid)
        return F.avg_pool2d(grid, CELL_SIZE, ceil_mode=True).flatten(2).permute(2, 0, 1)

    def keep_tiles(self, tiles: Tensor | slice) -> None:
        self.cells, self.ids = self.cells[:, tiles], self.ids[tiles]

    def append(self, keys: Tensor, ids: Tensor) -> None:
        self.cells, self.ids = torch.cat([self.cells, self.pool(keys)], 1), torch.cat([self.ids, ids])

    def measure(self, keys: Tensor, group_ids: Tensor | None) -> Tensor:
        """Return the distance of each patch's cell, (B, h * w)."""
        cells = self.pool(keys)
        indices = _find_nearest(cells, self.cells, _get_holdout_bias(group_ids, self.ids[:, GROUP]), 1)
        nearest = self.cells.gather(1, indices.expand(-1, -1, LAYOUT_WIDTH))
        rows, columns = (torch.arange(side, device=keys.device) // CELL_SIZE for side in self.grid)
        positions = (rows[:, None] * -(-self.grid[1] // CELL_SIZE) + columns).flatten()
        return torch.linalg.vector_norm(cells - nearest, dim=2)[positions].T

    def fit_scale(self, distances: Tensor, patch_scores: Tensor) -> None:
        """Make distances count only beyond those of good tiles. Where parts move or rotate, they then seldom do."""
        self.limit = distances.amax(1).quantile(LAYOUT_QUANTILE).clamp(min=1e-6)
        self.scale = LAYOUT_SLOPE * patch_scores.amax(1).quantile(LAYOUT_QUANTILE)

    def combine(self, distances: Tensor, patch_scores: Tensor) -> Tensor:
        return torch.maximum(patch_scores, self.scale * (distances / self.limit - LAYOUT_ONSET))


class Tile(NamedTuple):
    features: Features
    ids: Tensor  # (1, 2)


@register
class Memory(Model):
    name = "memory"
    Options = MemoryOptions
    size_multiple = map_stride = PATCH_SIZE
    defaults = {"image.size": (392, 392), "score.sigma": 0, "score.top_share": 0.005}
    presets = {"small": {"image.size": (224, 224), "model.bank_size": 8000}}
    resizable_buffers = tuple(
        f"{module}.{name}"
        for module, module_class in {"bank": Bank, "layout": Layout, "holdout": Holdout, "head": DefectHead}.items()
        for name in module_class.BUFFERS  # type: ignore[attr-defined]
    )

    def __init__(self, options: MemoryOptions, size: Size, pretrained: bool) -> None:
        super().__init__(options, size, pretrained)
        self.teacher = teacher = ExposureInvariantTeacher(options, size, pretrained, PATCH_SIZE)
        self.grid, width = teacher.grid, len(teacher.groups) * teacher.vit.embed_dim
        self.standardize, self.bank = Standardize(width), Bank(options, width)
        self.layout, self.holdout, self.head = Layout(self.grid), Holdout(), DefectHead(width)

    def maps(self, images: Tensor, targets: Features) -> Tensor:
        return self._compute_maps(targets, None)

    def held_out_maps(self, images: Tensor, targets: Features, group_ids: Tensor) -> Tensor:
        return self._compute_maps(targets, group_ids)

    def to_patches(self, features: Features) -> Tensor:
        """Levels of (B, C, h, w) -> standardized (B, h * w, levels * C)"""
        return self.standardize(torch.cat(features, 1)).flatten(1, 2)

    def measure(self, patches: Tensor, group_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the scores of `patches` before the defect head, and their neighbors in the bank."""
        scores, neighbors = self.bank.measure(patches, None if group_ids is None else group_ids[:, None])
        if self.options.layout:
            scores = self.layout.combine(self.layout.measure(patches @ self.bank.components, group_ids), scores)
        return scores, neighbors

    def compute_residuals(self, patches: Tensor, neighbors: Tensor) -> Tensor:
        """Return the direction in which each patch differs from its neighbors."""
        return F.normalize(patches - F.embedding(neighbors, self.bank.patches).float().mean(-2), dim=-1)

    def _compute_maps(self, features: Features, group_ids: Tensor | None) -> Tensor:
        patches = self.to_patches(features)
        scores, neighbors = self.measure(patches, group_ids)
        if len(self.head.prototypes):
            scores = self.head(scores, self.compute_residuals(patches, neighbors))
        return scores.unflatten(1, (1, *self.grid))

    def fit(self, loader: FeatureLoader) -> None:
        self._sample_patches(loader)
        self._select_patches(loader)
        scores, distances = self._score_tiles(loader)
        deviations = measure_deviations(scores.unflatten(1, self.grid), loader.image_ids, loader.category_ids)
        is_dropped = (deviations > DROP_DEVIATIONS) & self.options.drop_outliers
        if is_dropped.any():
            self.drop_images(loader.image_ids[is_dropped])
            self.bank.fit_radii()
            scores, distances = self._score_tiles(loader)
        if self.options.layout:
            self.layout.fit_scale(distances[~is_dropped], scores[~is_dropped])
            scores = self.layout.combine(distances, scores)
        self.holdout.record(loader.image_ids, scores.unflatten(1, (1, *self.grid)), deviations > SUSPECT_DEVIATIONS)
        self._record_reference(loader, scores)

    def drop_images(self, image_ids: Tensor) -> None:
        self.bank.keep_rows(~torch.isin(self.bank.ids[:, IMAGE], image_ids))
        self.layout.keep_tiles(~torch.isin(self.layout.ids[:, IMAGE], image_ids))

    def add_good_tiles(self, tiles: Iterable[tuple[Tensor, Tensor]], max_patch_count: int) -> None:
        """Store up to `max_patch_count` high-scoring patches of each of the good `tiles`, pairs of patches and ids."""
        bank, additions = self.bank, []
        for patches, ids in tiles:
            scores, indices = bank.measure(patches[0])[0].topk(min(max_patch_count, patches.shape[1]))
            rows = indices[scores > self.head.floor].repeat(self.options.neighbor_count)  # a score averages that many
            additions.append((patches[0, rows], ids.expand(len(rows), -1)))
            if self.options.layout:
                self.layout.append(patches @ bank.components, ids)
        if additions:
            patches, ids = (torch.cat(tensors) for tensors in zip(*additions))
            bank.append(patches, ids, float(bank.radii.median()))

    def update_holdout(self) -> None:
        """Apply a changed head to the held-out maps, and discard those that it has no reference for."""
        maps = self.head.rescore_reference().unflatten(1, (1, *self.grid))
        self.holdout.image_ids, self.holdout.maps = self.holdout.image_ids[: len(maps)], maps

    def _sample_patches(self, loader: FeatureLoader) -> None:
        """Fit the standardization and the components to random patches, and start the bank with some of them."""
        samples, sample_ids = [], []
        for tile, count in zip(_iterate_tiles(loader), _divide(SAMPLE_SIZE, loader.tile_count), strict=True):
            patches = torch.cat(tile.features, 1).flatten(2)[0].T
            samples.append(patches[torch.randperm(len(patches), generator=loader.generator)[:count]])
            sample_ids.append(tile.ids.expand(len(samples[-1]), -1))
        sample = torch.cat(samples)[..., None, None]
        self.standardize.fit(sample)
        patches = self.to_patches([sample])[:, 0]
        self.bank.components = torch.linalg.eigh((patches.T @ patches).double())[1].flip(1)[:, :KEY_WIDTH].float()
        rows = torch.randperm(len(patches), generator=loader.generator)[: self.options.bank_size // RANDOM_DIVISOR]
        self.bank.keep_rows(slice(0))
        self.bank.append(patches[rows], torch.cat(sample_ids)[rows])

    def _select_patches(self, loader: FeatureLoader) -> None:
        """Let each tile in turn add the patches that the bank covers worst."""
        bank, layout = self.bank, self.layout
        layout.keep_tiles(slice(0))
        layout_indices = set(torch.randperm(loader.tile_count, generator=loader.generator)[:LAYOUT_TILE_COUNT].tolist())
        counts = _divide(self.options.bank_size - len(bank.keys), loader.tile_count)
        for index, (tile, count) in enumerate(zip(_iterate_tiles(loader), counts, strict=True)):
            patches = self.to_patches(tile.features)[0]
            if self.options.layout and index in layout_indices:
                layout.append(patches[None] @ bank.components, tile.ids)
            if count:
                farthest = bank.measure(patches)[0].topk(min(count, len(patches))).indices
                bank.append(patches[farthest], tile.ids.expand(len(farthest), -1))
        bank.fit_radii()

    def _score_tiles(self, loader: FeatureLoader) -> tuple[Tensor, Tensor]:
        """Return the held-out patch scores and layout distances of all tiles, each (tiles, h * w)."""
        scores = self.bank.keys.new_zeros(loader.tile_count, self.grid[0] * self.grid[1])
        distances = torch.zeros_like(scores)
        for index, tile in enumerate(_iterate_tiles(loader)):
            patches, group_ids = self.to_patches(tile.features), tile.ids[:, GROUP]
            scores[index] = self.bank.measure(patches[0], group_ids)[0]
            if self.options.layout:
                distances[index] = self.layout.measure(patches @ self.bank.components, group_ids)
        return scores, distances

    def _record_reference(self, loader: FeatureLoader, scores: Tensor) -> None:
        """Store the residuals of the highest-scoring good patches, which `distill update` needs."""
        residuals = []
        for is_reference, tile in zip(self.head.select_reference(scores, loader.image_ids), _iterate_tiles(loader)):
            patches = self.to_patches(tile.features)[0, is_reference]
            residuals.append(self.compute_residuals(patches, self.bank.measure(patches, tile.ids[:, GROUP])[1]).half())
        self.head.reference_residuals = torch.cat(residuals)


def _iterate_tiles(loader: FeatureLoader) -> Iterator[Tile]:
    """Single tiles make the result independent of the batch size, which depends on the device."""
    features = (tile for batch in loader for tile in zip(*(level.split(1) for level in batch.features)))
    return map(Tile, map(list, features), torch.stack([loader.group_ids, loader.image_ids], 1).split(1))


def _divide(total: int, count: int) -> list[int]:
    """Return `count` nearly equal integers whose sum is `total`."""
    return [(index + 1) * total // count - index * total // count for index in range(count)]
