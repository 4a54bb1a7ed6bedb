"""Comparisons of an exported graph with PyTorch, and of a saved file with that graph."""

from dataclasses import dataclass

import numpy as np
import torch

from distill.deployment.export_formats import Runner
from distill.deployment.onnx_graph import NO_GROUP_ID
from distill.evaluation.evaluator import score_split
from distill.evaluation.results import SplitResults
from distill.inference.detector import require_finite
from distill.inference.exports import Backend
from distill.inference.metadata import ModelMetadata
from distill.inference.scorer import Scorer
from distill.inference.threshold import Calibration
from shards.errors import UserError
from shards.images import to_rgb
from shards.loader import ResizedImageDataset
from shards.synthetic import draw_washer

SCORE_TOLERANCE = 1e-3  # a fraction of the range of the scores
INT8_TOLERANCE = 0.05  # of a score; a runtime fuses the saved graph differently, and quantization amplifies that


@dataclass(frozen=True)
class HoldoutScorer:
    """Scores with PyTorch or with a graph. If the model `supports_holdout`, an image's own part is held out."""

    run: Runner
    supports_holdout: bool

    @classmethod
    def from_scorer(cls, scorer: Scorer) -> HoldoutScorer:
        def run(*inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            with scorer.inference():
                scores, maps = scorer(*(torch.tensor(array, device=scorer.device) for array in inputs))
            return scores.cpu().numpy(), maps.cpu().numpy()

        return cls(run, scorer.model.supports_holdout)

    def score_new_images(self, canvases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._score(canvases, np.full(len(canvases), NO_GROUP_ID, np.int64))

    def score_split(self, images: ResizedImageDataset) -> SplitResults:
        group_ids = iter(images.get_group_ids(range(len(images))))  # the batches come in this order
        return score_split(lambda batch: self._score(batch, np.fromiter(group_ids, np.int64, len(batch))), images)

    def _score(self, canvases: np.ndarray, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.run(canvases, group_ids) if self.supports_holdout else self.run(canvases)


def check_on_split(
    reference: HoldoutScorer, graph: HoldoutScorer, images: ResizedImageDataset, calibration: Calibration
) -> str:
    """Raise `UserError` unless the scores and verdicts of `graph` match `reference`. Return a line to print."""
    expected, actual = reference.score_split(images), graph.score_split(images)
    changed_verdict_count = np.count_nonzero(expected.get_verdicts(calibration) != actual.get_verdicts(calibration))
    # Scores are in standard deviations, so 1 is a lower bound for the range of a very small validation split.
    error = np.abs(expected.scores - actual.scores).max() / max(float(np.ptp(expected.scores)), 1.0)
    if not error <= SCORE_TOLERANCE or changed_verdict_count:
        raise UserError(
            f"The export differs from PyTorch by {error:.1e} of the score range, and in "
            f"{changed_verdict_count} verdicts. Nothing was written."
        )
    return f"The float graph matches PyTorch on {len(images)} validation images, within {error:.1e} of the score range."


def check_on_generated_images(
    reference: Backend, export: Backend, metadata: ModelMetadata, image_count: int, tolerance: float = SCORE_TOLERANCE
) -> float:
    """Raise `UserError` unless the scores of `export` match `reference`. Return their largest relative difference."""
    images = (draw_washer(np.random.default_rng(seed))[0] for seed in range(image_count))
    batches = [to_rgb(image, metadata.value_range, metadata.geometry.canvas)[None] for image in images]
    expected, actual = (
        np.concatenate([require_finite(*backend(batch))[0] for batch in batches]) for backend in (reference, export)
    )
    error = float((np.abs(expected - actual) / np.maximum(np.abs(expected), 1)).max())
    if error > tolerance:
        raise UserError(f"The export differs from the model by {error:.1e} of a score. Nothing was written.")
    return error
