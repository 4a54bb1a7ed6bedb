"""Assignment of physical parts to splits.

A seeded hash gives each part a position in [0, 1), which is cut into the intervals test, validation and training.
A part's split therefore does not depend on the other parts, unless a minimum count moves a boundary. Validation lies
between the other two, so such a boundary moves no part from training to test.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shards.errors import UserError
from shards.samples import GOOD, Listing, Sample

UNUSED = "unused"
CALIBRATION_PART_COUNT = 19  # the fewest that support a false-alarm rate of 5%
MAX_CALIBRATION_FRACTION = 0.4
EXACT_COUNT_LAYOUTS = ("aitex",)  # closed datasets, whose published protocol states the size of each split


@dataclass
class _Part:
    key: str
    samples: list[Sample]
    position: float

    @property
    def good_samples(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.label == GOOD]

    @property
    def defects(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.label != GOOD]


def get_position(key: str, seed: int) -> float:
    """Return a number in [0, 1) that is uniform over keys."""
    digest = hashlib.sha256(f"{seed}/{key}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def get_min_validation_count(part_count: float, image_count: float, fraction: float = 0.2) -> int:
    """Return how many of `part_count` good parts outside the test split validate, at least."""
    if MAX_CALIBRATION_FRACTION * image_count >= CALIBRATION_PART_COUNT:
        fraction = MAX_CALIBRATION_FRACTION
    return max(1, min(CALIBRATION_PART_COUNT, round(fraction * part_count)))


def assign_splits(
    samples_by_key: Mapping[str, list[Sample]],
    listing: Listing,
    val_defects: float,
    seed: int,
    val_fraction: float | None = None,
) -> None:
    """Set the `split` of one category's samples, which are grouped by part. A sample that is left out gets UNUSED.

    `val_fraction` replaces the layout's rule for the number of good validation parts.
    """
    parts = _create_parts(samples_by_key, seed)
    if all(sample.split is None for part in parts for sample in part.samples):
        is_protocol_kept = val_fraction == 0 and listing.layout in EXACT_COUNT_LAYOUTS
        _assign_all_splits(parts, listing, seed, None if is_protocol_kept else val_fraction)
        if not val_defects:
            _leave_out_defects(parts, "val")
    elif not _count_good_samples(_restrict_to_split(parts, "val")):
        training_parts = _sort_good_parts(_restrict_to_split(parts, "train"), listing, seed)
        _assign_by_position(training_parts, [], 0, listing.val_fraction, val_fraction, has_test_split=False)
    elif val_fraction:
        raise UserError("has a validation split of its own, so data.val_fraction must not be set.")
    _leave_out_defects(parts, "train")
    if val_defects:
        _move_defects_to_validation(_restrict_to_split(parts, "test"), val_defects, listing, seed)


def separate_images(samples_by_key: Mapping[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Return `samples_by_key` with each image as a part of its own."""
    return {
        f"{key}/{index}": [sample] for key, samples in samples_by_key.items() for index, sample in enumerate(samples)
    }


def _create_parts(samples_by_key: Mapping[str, list[Sample]], seed: int) -> list[_Part]:
    return [_Part(key, samples, get_position(key, seed)) for key, samples in samples_by_key.items()]


def _assign_all_splits(parts: list[_Part], listing: Listing, seed: int, exact_val_fraction: float | None) -> None:
    for part in parts:
        _set_split(part.samples, "test")
    good_parts = _sort_good_parts(parts, listing, seed)
    withheld_parts = _select_withheld_parts(good_parts)
    has_defects = any(part.defects for part in parts)
    _assign_by_position(
        good_parts, withheld_parts, listing.test_fraction, listing.val_fraction, exact_val_fraction, has_defects
    )


def _sort_good_parts(parts: list[_Part], listing: Listing, seed: int) -> list[_Part]:
    """Return the parts that have good images, by position."""
    good_parts = [part for part in parts if part.good_samples]
    if len(good_parts) == 1 and not good_parts[0].defects:  # splitting it is the only option, and is reported as a leak
        good_parts = _create_parts(separate_images({good_parts[0].key: good_parts[0].samples}), seed)
    image_count = _count_good_samples(good_parts)
    for part in good_parts:
        if len(part.good_samples) > image_count / 2:  # too large to hold out
            part.position = 1
    good_parts.sort(key=lambda part: part.position)
    if listing.layout in EXACT_COUNT_LAYOUTS:
        for rank, part in enumerate(good_parts):
            part.position = (rank + 0.5) / len(good_parts)
    return good_parts


def _select_withheld_parts(good_parts: list[_Part]) -> list[_Part]:
    """Return the parts with good and defective images whose defects are tested, so that none of their images train."""
    mixed_parts = [part for part in good_parts if part.defects]
    clean_parts = [part for part in good_parts if not part.defects]
    if len(clean_parts) >= 2 and _count_good_samples(clean_parts) >= _count_good_samples(mixed_parts):
        return mixed_parts
    if mixed_parts and len(good_parts) < 3:
        name = mixed_parts[0].defects[0].name
        raise UserError(
            f"the good images form {len(good_parts)} of the 3 groups that train, val and test need, and {name} is a "
            "defect in one of them. Use smaller groups or a `split` column, or ignore the groups with --by-image."
        )
    return mixed_parts[:1]  # most parts have a defect on some face, so they must train too


def _assign_by_position(
    good_parts: list[_Part],
    withheld_parts: list[_Part],
    test_limit: float,
    val_fraction: float,
    exact_val_fraction: float | None,
    has_test_split: bool,
) -> None:
    """Split the sorted `good_parts`. Without a test split, the parts below `test_limit` validate."""
    withheld_keys = {part.key for part in withheld_parts}
    parts = [part for part in good_parts if part.key not in withheld_keys]

    def is_in_test_interval(part: _Part) -> bool:
        return part.position < test_limit or part is good_parts[0]

    test_interval_count = sum(map(is_in_test_interval, parts))
    test_count = max(0, min(test_interval_count, len(parts) - 2)) if has_test_split else 0

    val_limit = test_limit + (1 - test_limit) * val_fraction
    val_interval_count = sum(part.position < val_limit for part in parts) - test_count
    remaining_fraction = 1 - test_limit if has_test_split else 1
    min_val_count = get_min_validation_count(
        remaining_fraction * len(parts), remaining_fraction * _count_good_samples(parts), val_fraction
    )
    val_count = max(min_val_count, min(val_interval_count, (len(parts) - test_count) // 2))
    training_start = min(max(test_count + val_count, test_interval_count), len(parts) - 1)
    if exact_val_fraction is not None:
        val_count = max(1, round(exact_val_fraction * (len(parts) - test_count))) if exact_val_fraction else 0
        training_start = min(test_count + val_count, len(parts) - 1)

    for index, part in enumerate(parts):
        _set_split(part.samples, "test" if index < test_count else "val" if index < training_start else "train")
    if len(parts) > 2:  # otherwise the withheld parts have the only good images to test
        for part in withheld_parts:
            _set_split(part.good_samples, "test" if is_in_test_interval(part) else UNUSED)


def _move_defects_to_validation(test_parts: list[_Part], fraction: float, listing: Listing, seed: int) -> None:
    parts = [_Part(part.key, part.samples, get_position(f"defects/{part.key}", seed)) for part in test_parts]
    parts = sorted((part for part in parts if part.defects), key=lambda part: part.position)
    if listing.layout in EXACT_COUNT_LAYOUTS:  # evenly spaced over the defect types
        parts.sort(key=lambda part: str(part.defects[0].label))
        selected_parts = [
            part for rank, part in enumerate(parts) if math.floor((rank + 1) * fraction) > math.floor(rank * fraction)
        ]
    else:
        count = max(1, sum(part.position < fraction for part in parts))
        selected_parts = parts[: min(count, len(parts) - 1)]
    for part in selected_parts:
        _set_split(part.samples, "val")


def _leave_out_defects(parts: list[_Part], split: str) -> None:
    for part in _restrict_to_split(parts, split):
        _set_split(part.defects, UNUSED)


def _restrict_to_split(parts: list[_Part], split: str) -> list[_Part]:
    """Return the parts that have samples in `split`, without their other samples."""
    return [
        _Part(part.key, samples, part.position)
        for part in parts
        if (samples := [sample for sample in part.samples if sample.split == split])
    ]


def _count_good_samples(parts: list[_Part]) -> int:
    return sum(len(part.good_samples) for part in parts)


def _set_split(samples: Iterable[Sample], split: str) -> None:
    for sample in samples:
        sample.split = split
