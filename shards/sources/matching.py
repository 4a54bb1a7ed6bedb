"""Assigns mask images and annotation files to the samples that they describe."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from shards.errors import UserError
from shards.samples import GOOD, Listing, Sample
from shards.sources.annotations.coco import match_coco_samples
from shards.sources.annotations.registry import identify_format
from shards.sources.annotations.yolo import find_class_file
from shards.sources.common import (
    ANNOTATION_NAMES,
    IMAGE_DIRECTORY_NAMES,
    MASK_NAMES,
    RUNS_DIRECTORY_NAME,
    get_directory_names,
    get_relative_name,
)
from shards.sources.inventory import format_examples, walk_entries
from shards.sources.sidecars import get_image_stems

NO_IMAGE_REASON = "a mask or annotation that belongs to no image"

type Key = tuple[str, ...]  # directory names, then a stem


class SampleIndex:
    """Finds the samples whose path corresponds to that of a mask.

    A mask's directories below `root` equal its image's below `root` or one of `image_roots`, or are a prefix of them.
    """

    def __init__(self, samples: list[Sample], root: Path, image_roots: Sequence[Path] = ()) -> None:
        self.samples = samples
        self.root = root
        self._by_path: dict[Key, list[Sample]] = defaultdict(list)
        self._by_prefix: dict[Key, list[Sample]] = defaultdict(list)
        for sample in samples:
            bases = [base for base in (root, *image_roots) if sample.image.is_relative_to(base)]
            directory_keys = {get_directory_names(sample.image, base) for base in bases}
            directory_keys |= {_remove_first(names, IMAGE_DIRECTORY_NAMES) for names in directory_keys}
            stem = sample.image.stem.lower()
            for names in directory_keys:
                self._by_path[*names, stem].append(sample)
            for prefix in {names[:length] for names in directory_keys for length in range(len(names))}:
                self._by_prefix[*prefix, stem].append(sample)

    def find_samples(self, mask: Path) -> list[Sample]:
        """Return the samples that match `mask` best. Defective samples take precedence over good ones."""
        names = get_directory_names(mask, self.root)
        image_names = _remove_first(names, MASK_NAMES + ANNOTATION_NAMES)
        keys = [(*directories, stem) for directories in (names, image_names) for stem in get_image_stems(mask)]
        if image_names != names:
            keys.append(image_names)  # an image can have a directory of masks
        for index in (self._by_path, self._by_prefix):
            for key in keys:
                if matches := index.get(key):
                    return [sample for sample in matches if sample.label != GOOD] or matches
        return []


def _remove_first(names: Key, removable_names: Sequence[str]) -> Key:
    index = next((index for index, name in enumerate(names) if name in removable_names), len(names))
    return names[:index] + names[index + 1 :]


def attach_masks(listing: Listing, index: SampleIndex, masks: Iterable[Path]) -> list[Path]:
    """Add the mask images `masks` to their samples. Return those that belong to no sample."""
    unmatched_masks = []
    for mask in masks:
        samples = index.find_samples(mask)
        if _is_ambiguous(samples):
            _refuse_ambiguous_match(mask, samples)
            listing.exclusion_reasons[mask] = "a mask that matches several good images"
        elif samples:
            for sample in samples:
                _get_mask_list(sample).append(mask)
        else:
            listing.exclusion_reasons[mask] = NO_IMAGE_REASON
            unmatched_masks.append(mask)
    return unmatched_masks


def attach_annotations(listing: Listing, index: SampleIndex) -> None:
    """Give each sample without a mask its annotation below `index.root`. The most exact format takes precedence."""
    files_by_format = defaultdict(list)
    for path, skip_reason in walk_entries(index.root):
        if not skip_reason and get_directory_names(path, index.root)[:1] != (RUNS_DIRECTORY_NAME,):
            files_by_format[identify_format(path)].append(path)

    for format_name in ("labelme", "coco", "yolo"):
        masked_names = {sample.name for sample in index.samples if _get_mask_list(sample)}
        for path in files_by_format[format_name]:
            samples = _match_coco_file(listing, index, path) if format_name == "coco" else index.find_samples(path)
            unmasked_samples = [sample for sample in samples if sample.name not in masked_names]
            if not unmasked_samples:
                reason = "an annotation of images that have another mask" if samples else NO_IMAGE_REASON
                listing.exclusion_reasons[path] = reason
            elif format_name != "coco" and _is_ambiguous(samples):
                _refuse_ambiguous_match(path, samples)
                listing.exclusion_reasons[path] = "an annotation that matches several good images"
            else:
                for sample in unmasked_samples:
                    _get_mask_list(sample).append(path)

    one_file_per_directory = {path.parent: path for path in files_by_format["yolo"]}.values()
    listing.metadata_files.update(filter(None, map(find_class_file, one_file_per_directory)))


def _match_coco_file(listing: Listing, index: SampleIndex, path: Path) -> list[Sample]:
    samples, unmatched_names = match_coco_samples(path, index.samples)
    if samples and unmatched_names:
        listing.ignored.append(
            f"{get_relative_name(path, index.root)}: the entries {format_examples(unmatched_names)} match no image."
        )
    return samples


def _get_mask_list(sample: Sample) -> list[Path]:
    return sample.empty_masks if sample.label == GOOD else sample.masks


def _is_ambiguous(samples: list[Sample]) -> bool:
    return len({sample.image.parent for sample in samples}) > 1


def _refuse_ambiguous_match(mask: Path, samples: list[Sample]) -> None:
    """Raise `UserError` unless all `samples` are good, in which case no result depends on `mask`."""
    if any(sample.label != GOOD for sample in samples):
        raise UserError(
            f"{mask}: matches several images ({format_examples(sample.name for sample in samples)}). "
            "Put it in the same subdirectories as its image."
        )
