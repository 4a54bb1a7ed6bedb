"""Detection of repeated shots of one physical part, also after a change of exposure, position or angle.

Each image is compared with a fixed number of candidates. They are aligned with it, the structure that all parts share
is subtracted, and the remaining surface texture is correlated.
"""

import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft
from scipy.cluster.hierarchy import DisjointSet

from shards.images import hash_pixels
from shards.parallel import prefetch, track_progress
from shards.value_range import ValueRange, measure_value_range, to_uint8

type Pair = tuple[int, int]

FINGERPRINT_SIDE = 96
MAX_SHIFT = 8  # in pixels of a fingerprint
START_ANGLES = (-4, 0, 4)  # in degrees
MIN_IMAGE_COUNT = 6  # fewer images do not show which structure all parts share
NEAREST_COUNT = 8
DISTANT_COUNT = 4
MAX_RANK = 256
REFERENCE_COUNT = 6
FREQUENCY_COUNT = 16
BLOCK_SIZE = 256
MIN_EXCESS_SIMILARITY = 0.28  # above the baseline, which is the median similarity of an image's candidates
MAX_RELATIVE_DISTANCE = 0.25
MIN_RELATIVE_CORRELATION = 0.25
CERTAIN_SIMILARITY = 0.66
SERIES_BASELINE = 0.45  # a higher baseline means that most candidates are shots of the image's own part
SERIES_SIMILARITY = 0.5

_INTERIOR = np.s_[MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT]
_HALF_SIZE_SHIFTS = np.r_[0 : MAX_SHIFT // 2 + 1, -MAX_SHIFT // 2 : 0]
_WINDOW = cv2.createHanningWindow((FINGERPRINT_SIDE, FINGERPRINT_SIDE), cv2.CV_32F)
_REFINEMENT_CRITERIA = cv2.TERM_CRITERIA_COUNT, 4, 0


@dataclass(slots=True)
class ImageSummary:
    """What packing keeps of a decoded image."""

    size: tuple[int, int]
    value_range: ValueRange | None  # None for an 8-bit image
    digest: str
    fingerprint: np.ndarray


class _Comparison(NamedTuple):
    """An image against one candidate. The references are its least similar candidates."""

    similarity: float  # the correlation of the two images after subtracting the references' mean
    relative_distance: float  # their squared difference, relative to the image's mean one from the references


def summarize_image(pixels: np.ndarray) -> ImageSummary:
    value_range = None if pixels.dtype == np.uint8 else measure_value_range(pixels)
    fingerprint = compute_fingerprint(to_uint8(pixels, value_range) if value_range else pixels)
    return ImageSummary((pixels.shape[0], pixels.shape[1]), value_range, hash_pixels(pixels), fingerprint)


def compute_fingerprint(pixels: np.ndarray) -> np.ndarray:
    """Return a high-pass thumbnail at unit local contrast, as int8. It does not depend on the exposure."""
    size = FINGERPRINT_SIDE, FINGERPRINT_SIDE
    thumbnail = cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA).astype(np.float32)
    gray = thumbnail.mean(axis=2) if thumbnail.ndim == 3 else thumbnail
    detail = gray - _blur(gray, 2)
    contrast = np.sqrt(_blur(detail * detail, 4)) + max(float(gray.max()), 1) / 400
    return np.clip(np.rint(24 * detail / contrast), -127, 127).astype(np.int8)


def group_duplicates(summaries: list[ImageSummary]) -> list[int]:
    """Return a part id for each image: the lowest index among the shots of its physical part."""
    return label_components(len(summaries), find_duplicates(summaries))


def label_components(count: int, pairs: Iterable[Pair]) -> list[int]:
    """Return, for each index below `count`, the lowest index that `pairs` connect it to."""
    components = DisjointSet(range(count))
    for pair in pairs:
        components.merge(*pair)
    labels: dict[int, int] = {}
    return [labels.setdefault(components[index], index) for index in range(count)]


def find_duplicates(summaries: Sequence[ImageSummary], start: int = 0) -> list[Pair]:
    """Return the pairs of indices that show one part. Pairs of two indices below `start` are not searched."""
    first_indices: dict[str, int] = {}
    pairs = [(first_indices.setdefault(summary.digest, index), index) for index, summary in enumerate(summaries)]
    copies = [(original, index) for original, index in pairs if original < index and index >= start]

    unique_indices = list(first_indices.values())
    fingerprints = [summaries[index].fingerprint for index in unique_indices]
    similar_pairs = _find_similar_pairs(fingerprints, sum(index < start for index in unique_indices))
    return copies + [(unique_indices[first], unique_indices[second]) for first, second in similar_pairs]


def _find_similar_pairs(fingerprints: Sequence[np.ndarray], start: int) -> list[Pair]:
    indices = range(start, len(fingerprints))
    if len(fingerprints) < MIN_IMAGE_COUNT or not indices:
        return []
    candidates = _find_candidates(fingerprints, indices)

    def compare_with_candidates(index: int) -> dict[int, _Comparison]:
        comparisons = _compare_images(fingerprints[index], [fingerprints[other] for other in candidates[index]])
        return dict(zip(candidates[index], comparisons))

    rows = track_progress(prefetch(compare_with_candidates, indices), "Comparing", len(indices))
    return _select_pairs(dict(zip(indices, rows)))


def _select_pairs(comparisons: dict[int, dict[int, _Comparison]]) -> list[Pair]:
    """Select the pairs that are much more similar than each image is to its other candidates."""
    baselines = {
        index: max(0, statistics.median(comparison.similarity for comparison in row.values()))
        for index, row in comparisons.items()
    }
    pairs = set()
    for index, row in comparisons.items():
        is_in_long_series = baselines[index] > SERIES_BASELINE
        certain_similarity = SERIES_SIMILARITY if is_in_long_series else CERTAIN_SIMILARITY
        for other, forward in row.items():
            backward = comparisons.get(other, {}).get(index, forward)
            min_similarity = max(baselines[index], baselines.get(other, 0)) + MIN_EXCESS_SIMILARITY
            exceeds_baseline = all(
                comparison.similarity > min_similarity and comparison.relative_distance < MAX_RELATIVE_DISTANCE
                for comparison in (forward, backward)
            )
            if exceeds_baseline or forward.similarity > certain_similarity:
                pairs.add((min(index, other), max(index, other)))
    return sorted(pairs)


def _find_candidates(fingerprints: Sequence[np.ndarray], indices: range) -> dict[int, list[int]]:
    """Return, for each of `indices`, the nearest images, the adjacent ones, and a few distant ones as references."""
    image_count = len(fingerprints)
    descriptors = np.stack([_compute_descriptor(fingerprint) for fingerprint in fingerprints])
    descriptors -= descriptors.mean(axis=0)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6

    rank_count = min(image_count - 1, MAX_RANK)
    distant_ranks = np.geomspace(min(2 * NEAREST_COUNT, rank_count), rank_count, DISTANT_COUNT, endpoint=False)
    ranks = np.r_[:NEAREST_COUNT, distant_ranks.astype(int)].clip(max=rank_count - 1)
    candidates = {}
    for block in batched(indices, BLOCK_SIZE, strict=False):
        for index, distances in zip(block, -descriptors[list(block)] @ descriptors.T):
            distances[index] = np.inf
            nearest = np.argpartition(distances, rank_count - 1)[:rank_count]
            ranked = nearest[np.argsort(distances[nearest], kind="stable")]
            adjacent = (index - 1) % image_count, (index + 1) % image_count
            candidates[index] = sorted({*ranked[ranks].tolist(), *adjacent})
    return candidates


def _compute_descriptor(fingerprint: np.ndarray) -> np.ndarray:
    """Return the amplitudes of the low frequencies, which a shift does not change."""
    amplitudes = np.abs(fft.rfft2(fingerprint * _WINDOW))
    return np.sqrt(amplitudes[np.r_[-FREQUENCY_COUNT:FREQUENCY_COUNT], :FREQUENCY_COUNT]).ravel()


def _compare_images(fingerprint: np.ndarray, candidates: Sequence[np.ndarray]) -> list[_Comparison]:
    target, *others = (_blur(image.astype(np.float32), 0.6) for image in (fingerprint, *candidates))
    images = np.stack([target[_INTERIOR], *_align_images(target, others)])  # (1 + candidates, H, W)
    images /= images.std(axis=(1, 2), keepdims=True) + 1e-6

    distances = np.square(images[1:] - images[0]).mean(axis=(1, 2))
    references = _select_references(images[1:], distances)
    relative_distances = distances / (distances[references].mean() + 1e-6)

    residuals = images - images[1:][references].mean(axis=0)
    # Signs weight all pixels equally, so that a few matching edges do not outweigh the texture.
    signs = np.stack([np.sign(residual - _blur(residual, 1.5)) for residual in residuals])
    similarities = (signs[1:] * signs[0]).mean(axis=(1, 2))
    return list(map(_Comparison, similarities.tolist(), relative_distances.tolist()))


def _select_references(candidates: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the indices of the most distant `candidates` that have the structure which the parts share."""
    indices = np.argsort(-distances)
    # A blank frame or another product is the most distant, but subtracting it would leave that structure in place.
    correlations = (candidates * np.median(candidates, axis=0)).mean(axis=(1, 2))
    is_typical = correlations >= MIN_RELATIVE_CORRELATION * np.quantile(correlations, 0.4)
    typical_indices = indices[is_typical[indices]]
    usable_indices = typical_indices if len(typical_indices) > 1 else indices
    return usable_indices[: min(REFERENCE_COUNT, len(usable_indices) - 1)]


def _align_images(target: np.ndarray, images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Shift and rotate each of `images` onto the interior of `target`."""
    interior = target[_INTERIOR]
    aligned_images = []
    for image, transform in zip(images, _estimate_transforms(target, images)):
        with suppress(cv2.error):  # the refinement diverges for unrelated images
            _, transform = cv2.findTransformECC(
                interior, image, transform, cv2.MOTION_EUCLIDEAN, _REFINEMENT_CRITERIA, np.empty(0), 3
            )
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        aligned_images.append(cv2.warpAffine(image, transform, interior.shape, flags=flags))
    return aligned_images


def _estimate_transforms(target: np.ndarray, images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a coarse 2x3 transform from the interior of `target` to each of `images`, by cross-correlation."""
    center = ((FINGERPRINT_SIDE - 1) / 2,) * 2
    rotations = [cv2.getRotationMatrix2D(center, angle, 1).astype(np.float32) for angle in START_ANGLES]
    target_spectra = _compute_half_size_spectra(cv2.warpAffine(target, matrix, target.shape) for matrix in rotations)
    transforms = []
    for spectrum in _compute_half_size_spectra(images):
        correlations = fft.irfft2(target_spectra.conj() * spectrum)[:, _HALF_SIZE_SHIFTS][..., _HALF_SIZE_SHIFTS]
        angle_index, row, column = np.unravel_index(correlations.argmax(), correlations.shape)
        transform = rotations[angle_index].copy()
        transform[:, 2] += 2 * _HALF_SIZE_SHIFTS[[column, row]] + transform[:, :2] @ (MAX_SHIFT, MAX_SHIFT)
        transforms.append(transform)
    return transforms


def _compute_half_size_spectra(images: Iterable[np.ndarray]) -> np.ndarray:
    size = FINGERPRINT_SIDE // 2, FINGERPRINT_SIDE // 2
    return fft.rfft2(np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images]))


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
