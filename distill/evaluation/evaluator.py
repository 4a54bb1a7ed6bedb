"""Scoring of a dataset's splits. Each image is scored once, on one rank."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distill import distributed
from distill.data import load_good_images
from distill.evaluation.accumulator import GroundTruth, SplitAccumulator
from distill.evaluation.audit import MIN_HOLDOUT_DEVIATION, GoodImage, audit_images, measure_contrast
from distill.evaluation.calibration import fit_calibration
from distill.evaluation.results import SplitResults
from distill.inference.detector import require_finite
from distill.inference.exports import Backend
from distill.inference.scorer import Scorer
from distill.inference.threshold import Calibration
from shards.geometry import choose_batch_size
from shards.loader import ResizedImageDataset
from shards.parallel import prefetch, track_progress

NORMALIZATION_IMAGE_COUNT = 32
MAX_AUDIT_PASSES = 3


def get_rank_batches(indices: Sequence[int], batch_size: int) -> list[tuple[int, ...]]:
    """Return this rank's batches. Each has the same images on any number of ranks, so it rounds the same way."""
    common_size = min(distributed.all_gather_objects(batch_size))  # the ranks' devices may differ
    batches = list(itertools.batched(indices, common_size, strict=False))
    return batches[distributed.get_rank() :: distributed.get_world_size()]


def score_split(backend: Scorer | Backend, images: ResizedImageDataset) -> SplitResults:
    """Score all of `images`. Outside the test split, a `Scorer` holds out each image's part if its model can."""

    def read_ground_truth(index: int) -> GroundTruth:
        record = images.records[index]
        return GroundTruth.from_mask(record, images.dataset.read_mask(record), images.geometry)

    def score_batch(indices: Sequence[int], canvases: np.ndarray) -> Iterable[Tensor]:
        if not isinstance(backend, Scorer):
            return map(torch.from_numpy, backend(canvases))
        with backend.inference():
            return backend.score_coarse_maps(compute_coarse_maps(backend, images, indices, canvases))

    batch_size = getattr(backend, "batch_size", None) or choose_batch_size(images.geometry)
    batches = get_rank_batches(range(len(images)), batch_size)
    indices = list(itertools.chain.from_iterable(batches))
    with (
        closing(prefetch(images.read_images, batches, workers=1)) as canvas_batches,
        closing(prefetch(read_ground_truth, indices)) as truths,
    ):
        is_alone = distributed.get_world_size() == 1
        outputs = map(score_batch, batches, canvas_batches)
        device = backend.device if isinstance(backend, Scorer) else torch.device("cpu")
        return _accumulate(outputs, track_progress(truths, "Scoring", len(indices)) if is_alone else truths, device)


def compute_coarse_maps(
    scorer: Scorer, images: ResizedImageDataset, indices: Sequence[int], canvases: np.ndarray
) -> Tensor:
    """Return the coarse maps of the `canvases` of `images` at `indices`, held out as `score_split` describes."""
    if not scorer.model.supports_holdout or images.split == "test":
        return scorer.compute_coarse_maps(scorer.upload(canvases))
    stored_maps = scorer.model.holdout.get_maps([images.records[index].digest for index in indices])
    if stored_maps is not None:
        return stored_maps
    return scorer.compute_coarse_maps(scorer.upload(canvases), scorer.upload(images.get_group_ids(indices)))


def score_batches(
    scorer: Scorer,
    canvas_batches: Iterable[np.ndarray],
    truths: Iterable[GroundTruth],
    group_id_batches: Iterable[np.ndarray],
) -> SplitResults:
    """Score this rank's batches with their parts held out, and return the results of all ranks."""

    def score_batch(canvases: np.ndarray, group_ids: np.ndarray) -> Iterable[Tensor]:
        with scorer.inference():
            return scorer(scorer.upload(canvases), scorer.upload(group_ids))

    return _accumulate(map(score_batch, canvas_batches, group_id_batches), truths, scorer.device)


def _accumulate(
    batch_outputs: Iterable[Iterable[Tensor]], truths: Iterable[GroundTruth], device: torch.device
) -> SplitResults:
    """`batch_outputs` has the scores and maps of each batch, and `truths` one item for each image."""
    accumulator = SplitAccumulator(device)
    outputs = (output for batch_output in batch_outputs for output in zip(*batch_output))
    for (score, anomaly_map), truth in zip(outputs, truths, strict=True):
        accumulator.add_image(score, anomaly_map, truth)
    results = SplitResults.merge(distributed.all_gather_objects(accumulator.get_results()))
    require_finite(np.array([score for _, score in results.scored]), np.empty(0))
    return results


def _list_good_indices(images: ResizedImageDataset) -> list[int]:
    return [index for index, record in enumerate(images.records) if record.is_good]


@dataclass
class Validator:
    """Fits the scorer's map normalization, and computes metrics without the test split."""

    scorer: Scorer
    images: ResizedImageDataset

    @property
    def has_defects(self) -> bool:
        return not all(record.is_good for record in self.images.records)

    @property
    def good_indices(self) -> list[int]:
        return _list_good_indices(self.images)

    @cached_property
    def calibration_images(self) -> ResizedImageDataset:
        """The images whose good ones set the threshold."""
        return load_good_images(self.images) if self.scorer.model.supports_holdout else self.images

    @cached_property
    def contrast_by_digest(self) -> dict[str, float]:
        images = self.calibration_images
        indices = _list_good_indices(images)
        canvases = (images.read_images([index])[0] for index in indices)
        contrasts = prefetch(lambda canvas: measure_contrast(images.geometry.select_scored_pixels(canvas)), canvases)
        return {images.records[index].digest: contrast for index, contrast in zip(indices, contrasts, strict=True)}

    def calibrate(self, false_alarm_rate: float) -> tuple[Calibration, SplitResults, list[GoodImage]]:
        """Return the thresholds, followed by the results of `fit_and_audit`."""
        dataset, (results, good_images) = self.images.dataset, self.fit_and_audit()
        calibration = fit_calibration(good_images, false_alarm_rate, dataset.categories)
        if dataset.validates_on_training_images and not self.scorer.model.supports_holdout:
            calibration = calibration.as_in_sample()
        return calibration, results, good_images

    def fit_and_audit(self) -> tuple[SplitResults, list[GoodImage]]:
        """Fit the normalization to the good images that pass the audit.

        Return the results of the validation split, and the audited images that set the threshold.
        The audit reads scores, which depend on the normalization, so both are repeated if an image is excluded.
        """
        excluded_digests: set[str] = set()
        for _ in range(MAX_AUDIT_PASSES):
            self.fit_normalization(excluded_digests)
            results = score_split(self.scorer, self.calibration_images)
            good_images = self.audit_results(results)
            previous_digests, excluded_digests = excluded_digests, {i.digest for i in good_images if i.exclusion}
            if excluded_digests == previous_digests:
                break
        return results if self.calibration_images is self.images else self.score_real_images(), good_images

    def audit_results(self, results: SplitResults) -> list[GoodImage]:
        contrasts = self.contrast_by_digest
        good_images = [
            GoodImage(record.name, record.digest, record.part, record.category, score, contrasts[record.digest])
            for record, score in results.scored
            if record.is_good
        ]
        model = self.scorer.model
        if not model.supports_holdout:
            return audit_images(good_images)
        good_images = [replace(image, is_suspect=model.holdout.is_suspect(image.digest)) for image in good_images]
        return audit_images(good_images, MIN_HOLDOUT_DEVIATION)

    def fit_normalization(self, excluded_digests: Collection[str] = ()) -> None:
        """Equation 10 of BSDRD: each student's mean and standard deviation over good validation pixels."""
        scorer, images = self.scorer, self.calibration_images
        indices = [i for i in _list_good_indices(images) if images.records[i].digest not in excluded_digests]
        sample = indices[:: math.ceil(len(indices) / NORMALIZATION_IMAGE_COUNT)]
        with scorer.inference():
            moments = torch.zeros(2, scorer.model.students, dtype=torch.float64, device=scorer.device)
            for batch in get_rank_batches(sample, scorer.batch_size):
                coarse_maps = compute_coarse_maps(scorer, images, batch, images.read_images(batch))
                rendered_maps = map(scorer.render, coarse_maps.unbind(1))
                maps = torch.stack([scorer.select_scored_pixels(student) for student in rendered_maps]).double()
                moments += torch.stack([maps.mean(2).sum(1), maps.square().mean(2).sum(1)])
        mean, mean_square = torch.stack(distributed.all_gather_objects(moments.cpu())).sum(0) / len(sample)
        scorer.mean.copy_(mean)
        scorer.std.copy_((mean_square - mean**2).clamp(min=1e-12).sqrt())

    def score_real_images(self) -> SplitResults:
        return score_split(self.scorer, self.images)
