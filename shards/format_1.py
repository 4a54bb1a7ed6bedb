"""Reproduces a pack of format 1 from its source, for the runs and sweeps that stored such a pack's hash.

Every rule and constant here, and the order of every operation, determines that hash.
"""

import json
import re
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from scipy import fft

from shards.dataset import INDEX_FILE, hash_index
from shards.duplicates import Pair, compute_fingerprint, label_components
from shards.images import RARE_SUFFIXES, decode_image
from shards.parallel import prefetch
from shards.parts import find_leaks, find_same_group_pairs
from shards.samples import GOOD, Listing, Sample
from shards.sources.annotations.registry import has_annotation_suffix
from shards.splits import UNUSED
from shards.validation import ValidatedSample
from shards.value_range import choose_white_level
from shards.writer import PackOptions, group_by_category, validate_source, write_shards

type Group = list[Sample]

_SHIFTS = np.r_[0:4, -3:0]
_BLOCK_SIZE = 256


def write_format_1_pack(directory: Path, source: Path, listing: Listing, options: PackOptions) -> None:
    """Like `write_pack`, with the rules of format 1."""
    items, problems = validate_source(source, _restore_listing(listing), options)
    peak = max(prefetch(_restore_fingerprint, items))
    leaks = []
    for category_items in group_by_category(items).values():
        leaks += _split_category(category_items, listing, options)
    records, shards = write_shards(directory, items)
    unused = [item.sample.name for item in items if item.sample.split == UNUSED]
    index: dict[str, Any] = {
        "format": 1,
        "layout": listing.layout,
        "white_level": choose_white_level(peak),
        "shards": shards,
        "records": [{key: value for key, value in asdict(record).items() if key != "cluster"} for record in records],
        "leaks": leaks,
        "skipped": [*map(_restore_message, problems), *(f"{name}: a defect on a part that trains." for name in unused)],
    }
    (directory / INDEX_FILE).write_text(json.dumps(index | {"hash": hash_index(index)}))


def _restore_listing(listing: Listing) -> Listing:
    """Return a copy of `listing` without the files that format 1 did not read."""
    samples = [
        replace(sample, masks=[path for path in sample.masks if not has_annotation_suffix(path)], empty_masks=[])
        for sample in listing.samples
        if listing.layout == "manifest" or sample.image.suffix.lower() not in RARE_SUFFIXES
    ]
    return replace(listing, samples=samples)


def _restore_message(problem: str) -> str:
    return re.sub(r"labeled good, but its mask .+ marks", "labelled good, but its mask marks", problem)


def _restore_fingerprint(item: ValidatedSample) -> int:
    """Compute a 16-bit image's fingerprint from its unscaled values, and return their maximum. Return 0 for 8 bits."""
    if item.image.value_range is None:
        return 0
    pixels = decode_image(item.sample.image)
    item.image.fingerprint = compute_fingerprint(pixels)
    return int(pixels.max())


# Duplicates


def _find_duplicates(items: list[ValidatedSample]) -> list[Pair]:
    first_indices: dict[str, int] = {}
    copies = [(first_indices.setdefault(item.image.digest, index), index) for index, item in enumerate(items)]
    return copies + (_find_similar_pairs([item.image.fingerprint for item in items]) if len(items) >= 4 else [])


def _find_similar_pairs(fingerprints: list[np.ndarray]) -> list[Pair]:
    count = len(fingerprints)
    mean = sum((each.astype(np.float32) for each in fingerprints), np.zeros((96, 96), np.float32)) / count
    thumbnails = np.stack([cv2.resize(each - mean, (16, 16), interpolation=cv2.INTER_AREA) for each in fingerprints])
    descriptors = _normalize(thumbnails).reshape(count, -1)
    neighbors = np.concatenate([_find_neighbors(descriptors, start) for start in range(0, count, _BLOCK_SIZE)])

    def correlate_with_neighbors(index: int) -> np.ndarray:
        spectra = fft.rfft2(_normalize(np.stack([fingerprints[other] for other in (index, *neighbors[index])]) - mean))
        rows = fft.ifft(spectra[1:] * spectra[0].conj(), axis=1)[:, _SHIFTS]
        return fft.irfft(rows)[..., _SHIFTS].max(axis=(1, 2))

    similarities = np.stack(list(prefetch(correlate_with_neighbors, range(count))))
    baselines = np.sort(similarities, axis=1)[:, similarities.shape[1] // 4].clip(min=0)
    thresholds = np.minimum(0.9, 0.25 + 1.75 * np.maximum(baselines[:, None], baselines[neighbors]))
    rows, columns = np.nonzero(similarities > thresholds)
    return sorted({(min(pair), max(pair)) for pair in zip(rows.tolist(), neighbors[rows, columns].tolist())})


def _normalize(images: np.ndarray) -> np.ndarray:
    return images / (np.sqrt(np.einsum("...ij,...ij->...", images, images))[..., None, None] + 1e-6)


def _find_neighbors(descriptors: np.ndarray, start: int) -> np.ndarray:
    similarities = descriptors[start : start + _BLOCK_SIZE] @ descriptors.T
    np.fill_diagonal(similarities[:, start:], -np.inf)
    count = min(16, len(descriptors) - 1)
    return np.argpartition(similarities, -count, axis=1)[:, -count:].copy()


# Splits


def _split_category(items: list[ValidatedSample], listing: Listing, options: PackOptions) -> list[tuple[str, str]]:
    """Split one category, and return its leaks."""
    samples = [item.sample for item in items]
    if all(sample.split == "test" for sample in samples):
        return []
    duplicates = _find_duplicates(items)
    indices = [index for index, sample in enumerate(samples) if sample.split != "test"]
    inner_pairs = duplicates if len(indices) == len(items) else _find_duplicates([items[index] for index in indices])
    pairs = [(indices[first], indices[second]) for first, second in inner_pairs] + find_same_group_pairs(samples)
    val_defects = options.get_val_defects(listing)
    if val_defects:
        pairs += duplicates
    groups = defaultdict(list)
    for label, sample in zip(label_components(len(samples), [] if options.by_image else pairs), samples):
        groups[label].append(sample)
    _assign_splits(_shuffle_groups(list(groups.values()), options.seed), listing, val_defects)
    return find_leaks(samples, duplicates)


def _shuffle_groups(groups: list[Group], seed: int) -> list[Group]:
    rng = np.random.default_rng(seed)
    shuffled_groups = []
    for is_test in (False, True):
        subset = [group for group in groups if all(sample.split == "test" for sample in group) == is_test]
        shuffled_groups += [subset[index] for index in rng.permutation(len(subset))]
    return shuffled_groups


def _assign_splits(groups: list[Group], listing: Listing, val_defects: float) -> None:
    if groups[0][0].split is None:
        _assign_test_split(groups, listing.test_fraction)
    if val_defects:
        _move_defects_to_validation(_restrict_groups(groups, "test"), val_defects)
    training_groups = _restrict_groups(groups, "train")
    given_count = _count_good(_restrict_groups(groups, "val"))
    if not given_count or val_defects:
        good_count = _count_good(training_groups)
        val_count = max(19 if 0.4 * good_count >= 19 else 1, round(good_count * listing.val_fraction))
        _set_group_split(_select_leading_groups(training_groups, val_count - given_count), "val")
    for group in _restrict_groups(groups, "train"):
        _set_group_split([[sample for sample in group if sample.label != GOOD]], UNUSED)


def _assign_test_split(groups: list[Group], fraction: float) -> None:
    good_count = _count_good(groups)
    clean_groups = [group for group in groups if _count_good([group]) == len(group)]
    is_mostly_clean = 2 * _count_good(clean_groups) >= good_count
    training_groups = clean_groups if is_mostly_clean else [group for group in groups if _count_good([group])]
    _set_group_split(groups, "test")
    _set_group_split(training_groups, "train")
    if len(clean_groups) < len(groups) and good_count > 2:
        missing_count = max(1, round(good_count * fraction)) - (good_count - _count_good(training_groups))
        _set_group_split(_select_leading_groups(training_groups, missing_count), "test")


def _move_defects_to_validation(test_groups: list[Group], fraction: float) -> None:
    groups_by_label = defaultdict(list)
    for group in test_groups:
        if defects := [sample for sample in group if sample.label != GOOD]:
            groups_by_label[defects[0].label].append(group)
    target_count = moved_count = 0.0
    for label in sorted(groups_by_label, key=str):
        for group in groups_by_label[label]:
            target_count += fraction * len(group)
            if moved_count + len(group) / 2 < target_count:
                _set_group_split([group], "val")
                moved_count += len(group)


def _select_leading_groups(groups: list[Group], target_count: int) -> list[Group]:
    """Return the first groups that have `target_count` good images, but never more than half of all."""
    max_count = _count_good(groups) // 2
    if all(_count_good([group]) > max_count for group in groups):
        groups = [[sample] for group in groups for sample in group]
    selected_groups, count = [], 0
    for group in groups:
        if count < target_count and count + _count_good([group]) <= max_count:
            selected_groups.append(group)
            count += _count_good([group])
    return selected_groups


def _restrict_groups(groups: list[Group], split: str) -> list[Group]:
    return [subset for group in groups if (subset := [sample for sample in group if sample.split == split])]


def _count_good(groups: list[Group]) -> int:
    return sum(sample.label == GOOD for group in groups for sample in group)


def _set_group_split(groups: list[Group], split: str) -> None:
    for group in groups:
        for sample in group:
            sample.split = split
