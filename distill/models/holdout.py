"""The held-out anomaly maps of the good images that a model was fitted to."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOP_PIXEL_COUNT = 16  # of a map that is upsampled by 2
MAX_SUSPECT_FRACTION = 0.1
MIN_IMAGE_COUNT = 20  # of a category; fewer give no usable deviation


def get_image_id(digest: str) -> int:
    """Return an int64 that identifies the image with the pixel digest `digest`."""
    return int(digest[:15], 16)


def measure_deviations(maps: Tensor, image_ids: Tensor, category_ids: Tensor) -> Tensor:
    """Return by how many robust standard deviations each tile's image scores above the median of its category.

    `maps` is (tiles, h, w). The result is 0 for all but the highest-scoring `MAX_SUSPECT_FRACTION` of the images.
    """
    image_count = len(image_ids.unique())
    images = maps.unflatten(0, (image_count, -1)).split(1)
    pixels = (F.interpolate(tiles, scale_factor=2, mode="bilinear").flatten() for tiles in images)
    scores = torch.stack([values.topk(TOP_PIXEL_COUNT).values.mean() for values in pixels])
    category_ids = category_ids.view(image_count, -1)[:, 0]
    deviations = torch.zeros_like(scores)
    for category_id in category_ids.unique():
        is_member = category_ids == category_id
        if len(own_scores := scores[is_member]) >= MIN_IMAGE_COUNT:
            median = own_scores.median()
            standard_deviation = 1.4826 * (own_scores - median).abs().median().clamp(min=1e-6)
            is_high = is_member & (scores > own_scores.quantile(1 - MAX_SUSPECT_FRACTION))
            deviations[is_high] = (scores[is_high] - median) / standard_deviation
    return deviations.repeat_interleave(len(maps) // image_count)


class Holdout(nn.Module):
    """One row for each tile. It is stored with the weights, so that a threshold can be set without the images."""

    BUFFERS = ("image_ids", "maps", "suspect_ids")
    image_ids: Tensor
    maps: Tensor  # (tiles, students, h, w), each computed without the tile's own part
    suspect_ids: Tensor  # the images that may be mislabeled defects

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("image_ids", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("maps", torch.zeros(0))
        self.register_buffer("suspect_ids", torch.zeros(0, dtype=torch.int64))

    def record(self, image_ids: Tensor, maps: Tensor, is_suspect: Tensor) -> None:
        self.image_ids, self.maps, self.suspect_ids = image_ids.clone(), maps, image_ids[is_suspect].unique()

    def get_maps(self, digests: Sequence[str]) -> Tensor | None:
        """Return the maps of all tiles of the images with `digests`, or None if one of them has no row."""
        maps = [self.maps[self.image_ids == get_image_id(digest)] for digest in digests]
        return torch.cat(maps) if all(map(len, maps)) else None

    def is_suspect(self, digest: str) -> bool:
        return get_image_id(digest) in self.suspect_ids
