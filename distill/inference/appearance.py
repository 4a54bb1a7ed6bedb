"""A Gaussian model of the descriptors of one product, whose distance reveals another product."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

COMPONENT_COUNT = 12
MAX_DEVIATION = 3  # in standard deviations, so that a defect that changes a few features has a bounded effect
DECIMALS = 3


class AppearanceModel(BaseModel):
    """Has one Gaussian for each half of the image. Its covariance is the identity plus the principal components."""

    model_config = ConfigDict(frozen=True)

    mean: list[list[float]]  # (halves, features)
    deviation: list[list[float]]  # (halves, features)
    components: list[list[list[float]]]  # (halves, components, features), scaled for the Woodbury identity

    @classmethod
    def fit(cls, descriptors: np.ndarray) -> Self:
        """`descriptors` is (images, halves, features)."""
        mean = descriptors.mean(0, dtype=np.float64)
        _, singular_values, directions = np.linalg.svd((descriptors - mean).swapaxes(0, 1), full_matrices=False)
        variances = singular_values[:, :COMPONENT_COUNT, None] ** 2 / len(descriptors)
        components = directions[:, :COMPONENT_COUNT] * np.sqrt(variances / (1 + variances))
        return cls(
            mean=mean.round(DECIMALS).tolist(),
            deviation=np.sqrt(1 + descriptors.var(0, dtype=np.float64)).round(DECIMALS).tolist(),
            components=components.round(2 * DECIMALS).tolist(),
        )

    def compute_distances(self, descriptors: np.ndarray) -> np.ndarray:
        """(..., halves, features) -> (..., halves): the RMS Mahalanobis distances."""
        mean, deviation, components = map(np.array, (self.mean, self.deviation, self.components))
        residuals = np.clip(descriptors - mean, -MAX_DEVIATION * deviation, MAX_DEVIATION * deviation)
        explained = np.einsum("...hf,hcf->...hc", residuals, components)
        squared_distances = np.square(residuals).sum(-1) - np.square(explained).sum(-1)
        return np.sqrt(squared_distances.clip(0) / mean.shape[-1])
