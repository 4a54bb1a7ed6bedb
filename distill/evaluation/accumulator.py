"""Accumulation of scores, pixel histograms and small heat maps on the device that holds the anomaly maps."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distill.device import copy_to_device
from distill.evaluation.intervals import get_jackknife_block
from distill.evaluation.metrics import BIN_COUNT, MAX_BIN_EDGE, MIN_BIN_EDGE, PixelHistogram
from distill.evaluation.results import GroupKey, SplitResults
from distill.inference.preview_size import MAP_PIXELS, fit_size
from shards.dataset import Record
from shards.geometry import Geometry

MAX_MAP_PIXELS = 2**26  # of all heat maps that one rank keeps for a split


@dataclass(frozen=True)
class GroundTruth:
    """An image's pixel labels after the model's crop. They have the image's own resolution, so no defect vanishes."""

    record: Record
    size: tuple[int, int] | None  # None for a defect without a mask, whose pixels do not count
    defect_indices: np.ndarray | None = None  # into the flattened image; None without a mask
    defect_weights: np.ndarray | None = None  # one over the area of each defect pixel's region
    ignored_indices: np.ndarray | None = None  # of the pixels that count as neither good nor defective

    @classmethod
    def from_mask(cls, record: Record, mask: np.ndarray | None, geometry: Geometry) -> Self:
        if mask is None and not record.is_good:
            return cls(record, None)
        height, width = (record.height, record.width) if mask is None else mask.shape
        rows, columns = geometry.get_visible_slices(height, width)
        ignored = geometry.resize_ignored(height, width)
        ignored_indices = None if ignored is None else np.flatnonzero(ignored)
        if mask is None:
            return cls(record, (rows.stop - rows.start, columns.stop - columns.start), ignored_indices=ignored_indices)
        visible_mask = mask[rows, columns] if ignored is None else mask[rows, columns] & ~ignored
        indices = np.flatnonzero(visible_mask)
        _, labels = cv2.connectedComponents(visible_mask.astype(np.uint8), connectivity=8)
        regions = labels.ravel()[indices].astype(np.intp)
        return cls(record, visible_mask.shape, indices, 1 / np.bincount(regions)[regions], ignored_indices)

    @property
    def is_cropped_away(self) -> bool:
        return self.defect_indices is not None and not len(self.defect_indices)


def count_pixels(anomaly_map: Tensor, truth: GroundTruth) -> Tensor:
    """Return one image's rows of `PixelHistogram.counts`. Without defect pixels, that is only the first row."""
    device = anomaly_map.device
    bins = _get_bin_indices(F.interpolate(anomaly_map[None, None], truth.size, mode="bilinear").flatten())
    all_counts = _sum_by_bin(bins)
    if truth.ignored_indices is not None:
        all_counts -= _sum_by_bin(bins[copy_to_device(torch.from_numpy(truth.ignored_indices), device)])
    if truth.defect_indices is None:
        return all_counts[None]
    defect_bins = bins[copy_to_device(torch.from_numpy(truth.defect_indices), device)]
    defect_counts = _sum_by_bin(defect_bins)
    region_counts = _sum_by_bin(defect_bins, copy_to_device(torch.from_numpy(truth.defect_weights), device))
    return torch.stack([all_counts - defect_counts, defect_counts, region_counts])


def _get_bin_indices(scores: Tensor) -> Tensor:
    # asinh, in operations that are vectorized on a CPU
    scaled = scores.square().add_(1).sqrt_().add_(scores.abs()).log_().copysign_(scores)
    scaled.sub_(MIN_BIN_EDGE).mul_(BIN_COUNT / (MAX_BIN_EDGE - MIN_BIN_EDGE))
    return scaled.nan_to_num_().clamp_(0, BIN_COUNT - 1).long()


def _sum_by_bin(bins: Tensor, weights: Tensor | None = None) -> Tensor:
    """`torch.bincount`, without its host read."""
    totals = torch.zeros(BIN_COUNT, dtype=torch.float64, device=bins.device)
    return totals.scatter_add_(0, bins, totals.new_ones(1).expand(len(bins)) if weights is None else weights)


def _shrink_map(anomaly_map: Tensor, max_pixels: int) -> Tensor:
    """Return a float16 map of about `max_pixels`. Max pooling keeps the peak of a small defect."""
    pooled = F.adaptive_max_pool2d(anomaly_map[None].float(), fit_size(anomaly_map.shape, max_pixels))[0]
    limit = torch.finfo(torch.float16).max
    return pooled.clamp(-limit, limit).half()


class SplitAccumulator:
    """Only `get_results` reads from the device."""

    def __init__(self, device: torch.device) -> None:
        def create_counts() -> Tensor:
            return torch.zeros(3, BIN_COUNT, dtype=torch.float64, device=device)

        self.records: list[Record] = []
        self.scores: list[Tensor] = []
        self.maps: list[Tensor] = []
        self.map_pixels = MAP_PIXELS
        self.counts_by_group: dict[GroupKey, Tensor] = defaultdict(create_counts)
        self.counts_by_block: dict[int, Tensor] = defaultdict(create_counts)
        self.cropped_away_count = 0

    def add_image(self, score: Tensor, anomaly_map: Tensor, truth: GroundTruth) -> None:
        self.records.append(truth.record)
        self.scores.append(score)
        self._keep_map(anomaly_map)
        self.cropped_away_count += truth.is_cropped_away
        if truth.size is None:
            return
        counts = count_pixels(anomaly_map, truth)
        self.counts_by_group[GroupKey.from_record(truth.record)][: len(counts)].add_(counts)
        self.counts_by_block[get_jackknife_block(truth.record.part)][: len(counts)].add_(counts)

    def get_results(self) -> SplitResults:
        scores = torch.stack(self.scores).tolist() if self.scores else []
        return SplitResults(
            list(zip(self.records, scores)),
            {group: PixelHistogram(counts.cpu().numpy()) for group, counts in self.counts_by_group.items()},
            {block: PixelHistogram(counts.cpu().numpy()) for block, counts in self.counts_by_block.items()},
            self.cropped_away_count,
            {record.name: small_map.cpu().numpy() for record, small_map in zip(self.records, self.maps)},
        )

    def _keep_map(self, anomaly_map: Tensor) -> None:
        self.maps.append(_shrink_map(anomaly_map, self.map_pixels))
        if len(self.maps) * self.map_pixels > MAX_MAP_PIXELS:
            self.map_pixels //= 2
            self.maps = [_shrink_map(small_map, self.map_pixels) for small_map in self.maps]
