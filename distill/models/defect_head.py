"""Raises the score of a patch that differs from good patches in the same direction as a known defect does."""

import torch
from torch import Tensor, nn

MAX_REFERENCE_IMAGES = 512
REFERENCE_PATCHES_PER_IMAGE = 24
MAX_REFERENCE_FRACTION = 0.25  # of all patches, for small inputs


class DefectHead(nn.Module):
    """It changes only scores above `floor`, so the good patches above it suffice to set a new threshold."""

    BUFFERS = ("prototypes", "reference_scores", "reference_residuals")
    prototypes: Tensor  # unit residuals of defective patches; empty until `distill update` finds that they help
    center: Tensor
    gain: Tensor
    floor: Tensor
    spread: Tensor  # of the highest scores of good tiles
    reference_scores: Tensor  # (tiles, h * w): the first tiles of the holdout, before this head
    reference_residuals: Tensor  # one row for each of `reference_scores` above `floor`

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(0, width))
        self.register_buffer("reference_scores", torch.zeros(0))
        self.register_buffer("reference_residuals", torch.zeros(0, width, dtype=torch.float16))
        for name in ("center", "gain", "floor", "spread"):
            self.register_buffer(name, torch.zeros(()))

    def select_reference(self, scores: Tensor, image_ids: Tensor) -> Tensor:
        """Set `floor` from the held-out `scores` of the first images, and return the mask of their patches above it."""
        image_ids, tile_counts = image_ids.unique_consecutive(return_counts=True)
        image_count = min(len(image_ids), MAX_REFERENCE_IMAGES)
        self.reference_scores = scores = scores[: int(tile_counts[:image_count].sum())].clone()
        patch_count = min(REFERENCE_PATCHES_PER_IMAGE * image_count, int(MAX_REFERENCE_FRACTION * scores.numel()))
        self.floor = scores.flatten().topk(patch_count + 1).values[-1].clone()
        peaks = scores.amax(1)
        self.spread = (peaks.quantile(0.84) - peaks.median()).clamp(min=1e-6)  # a robust standard deviation
        return scores > self.floor

    def set_prototypes(self, prototypes: Tensor, weight: float) -> None:
        """With a `weight` of 1, a standard deviation of the similarity of good patches adds one `spread`."""
        self.prototypes = prototypes
        deviation, self.center = torch.std_mean(self.measure_similarity(self.reference_residuals.float()))
        self.gain = weight * self.spread / deviation.clamp(min=1e-6)

    def measure_similarity(self, residuals: Tensor) -> Tensor:
        return (residuals @ self.prototypes.T).amax(-1)

    def forward(self, scores: Tensor, residuals: Tensor) -> Tensor:
        ramp = ((scores - self.floor) / self.spread).clamp(0, 1)
        return scores + self.gain * ramp * (self.measure_similarity(residuals) - self.center)

    def rescore(self, scores: Tensor, residuals: Tensor) -> Tensor:
        """Return `forward` of `scores`, given the `residuals` of only those above `floor`."""
        scores, is_above = scores.clone(), scores > self.floor
        if len(self.prototypes):
            scores[is_above] = self(scores[is_above], residuals.float())
        return scores

    def rescore_reference(self) -> Tensor:
        return self.rescore(self.reference_scores, self.reference_residuals)
