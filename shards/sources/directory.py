"""The `folders` layout: good/, and optionally bad/ and masks/."""

from pathlib import Path

from shards.errors import UserError
from shards.samples import GOOD, Listing, Sample
from shards.sources.common import (
    ANNOTATION_NAMES,
    BAD_NAMES,
    GOOD_NAMES,
    MASK_NAMES,
    RUNS_DIRECTORY_NAME,
    check_nested_directories,
    filter_subdirectories,
    find_subdirectory,
    get_relative_name,
    list_image_files,
    list_subdirectories,
)
from shards.sources.matching import SampleIndex, attach_annotations, attach_masks
from shards.sources.sidecars import get_image_stems, separate_masks


def read_directory(root: Path, requires_good: bool = True) -> Listing | None:
    good_directory = _find_good_directory(root)
    if not good_directory and (requires_good or not find_subdirectory(root, *BAD_NAMES)):
        return None
    samples, masks = _list_labeled_directory(root, good_directory, is_good=True) if good_directory else ([], [])

    image_roots = []
    if good_directory != root:
        bad_directory = find_subdirectory(root, *BAD_NAMES)
        mask_directories = filter_subdirectories(root, *MASK_NAMES, *ANNOTATION_NAMES)
        _check_other_directories(root, [good_directory, bad_directory, *mask_directories])
        masks += list_image_files(*mask_directories)
        if bad_directory:
            defective_samples, sidecar_masks = _list_labeled_directory(root, bad_directory, is_good=False)
            samples += defective_samples
            masks += sidecar_masks
            image_roots.append(bad_directory)

    listing = Listing("folders", samples)
    index = SampleIndex(samples, root, image_roots)
    _check_unmatched_masks(attach_masks(listing, index, masks), samples)
    attach_annotations(listing, index)
    return listing


def _find_good_directory(root: Path) -> Path | None:
    """Return good/, which can be `root` itself."""
    has_both_labels = filter_subdirectories(root, *GOOD_NAMES) and filter_subdirectories(root, *BAD_NAMES)
    if root.resolve().name.lower() in GOOD_NAMES and not has_both_labels:
        return root
    return find_subdirectory(root, *GOOD_NAMES)


def _list_labeled_directory(root: Path, directory: Path, *, is_good: bool) -> tuple[list[Sample], list[Path]]:
    """Return the samples and the mask images below `directory`."""
    files = list_image_files(directory)
    images, masks = separate_masks(files, directory)
    for file in files if is_good else images:
        check_nested_directories(file, directory, is_good=is_good)
    samples = [
        Sample(image, get_relative_name(image, root), GOOD if is_good else _get_defect_type(image, directory))
        for image in images
    ]
    return samples, masks


def _get_defect_type(image: Path, bad_directory: Path) -> str:
    parts = image.relative_to(bad_directory).parts
    return parts[0] if len(parts) > 1 else "bad"


def _check_other_directories(root: Path, known_directories: list[Path | None]) -> None:
    for directory in list_subdirectories(root):
        if directory not in known_directories and directory.name != RUNS_DIRECTORY_NAME and list_image_files(directory):
            raise UserError(
                f"{directory}: holds images, but is not good/, bad/ or masks/. "
                "Move it into one of them, or out of the dataset."
            )


def _check_unmatched_masks(masks: list[Path], samples: list[Sample]) -> None:
    good_stems = {sample.image.stem.lower() for sample in samples if sample.label == GOOD}
    for mask in masks:
        if good_stems.isdisjoint(get_image_stems(mask)):
            raise UserError(
                f"{mask}: belongs to no image. Give a mask its image's path below bad/, with or without _mask."
            )
