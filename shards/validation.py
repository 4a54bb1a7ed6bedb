"""Decodes each sample of a source, to check its image and masks."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from shards import images
from shards.duplicates import ImageSummary, summarize_image
from shards.errors import UserError
from shards.masks import (
    MIN_BACKGROUND_FRACTION,
    Frame,
    UnknownFrameError,
    detect_frame,
    get_border,
    is_empty_mask,
    read_mask,
)
from shards.parallel import prefetch, track_progress
from shards.samples import GOOD, Listing, Sample
from shards.sources.annotations.registry import has_annotation_suffix
from shards.sources.sidecars import is_unmatched_mask


@dataclass(slots=True)
class ValidatedSample:
    sample: Sample
    image: ImageSummary
    mask_png: bytes | None
    may_be_inverted: bool = False


type ValidationResult = ValidatedSample | UserError


def validate_samples(listing: Listing) -> tuple[list[ValidatedSample], list[str]]:
    """Return the usable samples of `listing`, and an error message for each of the others."""
    validate = partial(_try_validate_sample, masks_hold_ids=listing.masks_hold_ids)
    results = list(track_progress(prefetch(validate, listing.samples), "Checking", len(listing.samples)))

    retry_indices = [index for index, result in enumerate(results) if isinstance(result, UnknownFrameError)]
    if retry_indices and (frame := _detect_common_frame(results)):
        retry_samples = [listing.samples[index] for index in retry_indices]
        for index, result in zip(retry_indices, prefetch(partial(validate, default_frame=frame), retry_samples)):
            results[index] = result

    results = _reject_inverted_masks(results)
    messages = [str(result) for result in results if isinstance(result, UserError)]
    return _select_valid(results), messages


def _select_valid(results: list[ValidationResult]) -> list[ValidatedSample]:
    return [result for result in results if isinstance(result, ValidatedSample)]


def _try_validate_sample(sample: Sample, masks_hold_ids: bool, default_frame: Frame | None = None) -> ValidationResult:
    try:
        return _validate_sample(sample, masks_hold_ids, default_frame)
    except UserError as error:
        return type(error)(str(error))  # without the traceback, which references the decoded pixels


def _validate_sample(sample: Sample, masks_hold_ids: bool, default_frame: Frame | None) -> ValidatedSample:
    pixels = images.decode_image(sample.image)
    size = pixels.shape[:2]
    if is_unmatched_mask(sample.image, pixels):
        raise UserError(f"{sample.image}: has the name and pixels of a mask, but is not the mask of any image.")

    mask = read_mask(sample.masks, sample.image, size, masks_hold_ids, default_frame)
    has_defect = bool(sample.masks) and bool(mask.any())
    sample.label = sample.label or ("defect" if has_defect else GOOD)
    if sample.label == GOOD:
        marking_files = [path for path in sample.empty_masks if not is_empty_mask(path, sample.image, size)]
        if has_defect or marking_files:
            path = (marking_files or sample.masks)[0]
            raise UserError(f"{sample.image}: labeled good, but its mask {path} marks a defect.")
    if not has_defect:
        return ValidatedSample(sample, summarize_image(pixels), None)

    may_be_inverted = not masks_hold_ids and _may_be_inverted(sample, mask)
    if may_be_inverted and get_border(mask).all():
        raise _create_inversion_error(sample)
    mask_png = images.encode_png(mask.astype(np.uint8) * 255)
    return ValidatedSample(sample, summarize_image(pixels), mask_png, may_be_inverted)


def _detect_common_frame(results: list[ValidationResult]) -> Frame | None:
    """Return the frame of the masks whose size shows one, if they all agree."""
    frames = set()
    for item in _select_valid(results):
        for path in item.sample.masks:
            frames.add(detect_frame(path, item.sample.image, item.image.size))
    frames.discard(None)
    return frames.pop() if len(frames) == 1 else None


def _may_be_inverted(sample: Sample, mask: np.ndarray) -> bool:
    if all(map(has_annotation_suffix, sample.masks)) or mask.all():
        return False
    return bool(mask.mean() > 0.5 and get_border(mask).mean() > MIN_BACKGROUND_FRACTION)


def _reject_inverted_masks(results: list[ValidationResult]) -> list[ValidationResult]:
    """A large defect can reach most of the border. It is accepted only where most masks are clearly not inverted."""
    masked_items = [item for item in _select_valid(results) if item.mask_png]
    if 2 * sum(item.may_be_inverted for item in masked_items) < len(masked_items):
        return results
    return [
        _create_inversion_error(result.sample)
        if isinstance(result, ValidatedSample) and result.may_be_inverted
        else result
        for result in results
    ]


def _create_inversion_error(sample: Sample) -> UserError:
    return UserError(
        f"{sample.masks[0]}: marks most of the image and its border, so it is probably inverted. Save it with white "
        "defects on black. If the defect is that large, use an all-white mask or an annotation file."
    )
