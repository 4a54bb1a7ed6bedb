"""MVTec AD and the datasets that follow it: MPDD, AeBAD, BTAD, LOCO, MVTec AD 2 and converted VisA."""

from pathlib import Path

from shards.errors import UserError
from shards.samples import GOOD, SPLITS, Listing, Sample
from shards.sources.common import (
    ANNOTATION_NAMES,
    BAD_NAMES,
    GOOD_NAMES,
    MASK_NAMES,
    SPLIT_NAMES,
    check_nested_directories,
    could_mean_good,
    filter_subdirectories,
    find_subdirectory,
    get_directory_names,
    get_relative_name,
    list_image_files,
    list_subdirectories,
    normalize_label,
)
from shards.sources.matching import SampleIndex, attach_annotations, attach_masks
from shards.sources.sidecars import separate_masks

MAX_CATEGORY_DEPTH = 2
_SPLIT_NAMES = SPLIT_NAMES | {"test_public": "test"}


def read_mvtec(root: Path) -> Listing | None:
    listing = Listing("mvtec", [])
    directories = _find_category_directories(root, MAX_CATEGORY_DEPTH)
    names = [directory.resolve().name for directory in directories]
    for directory, name in zip(directories, names):
        category = name if names.count(name) == 1 else get_relative_name(directory, root)
        _add_category(listing, root, directory, category)
    return listing if listing.samples else None


def _find_split_directory(directory: Path, split: str) -> Path | None:
    return find_subdirectory(directory, *(name for name, value in _SPLIT_NAMES.items() if value == split))


def _find_category_directories(directory: Path, depth: int) -> list[Path]:
    train_directory = _find_split_directory(directory, "train")
    if train_directory and find_subdirectory(train_directory, *GOOD_NAMES):
        return [directory]
    subdirectories = list_subdirectories(directory) if depth else []
    return [match for subdirectory in subdirectories for match in _find_category_directories(subdirectory, depth - 1)]


def _add_category(listing: Listing, root: Path, directory: Path, category: str) -> None:
    category_samples, test_directories = [], []
    for split in SPLITS:
        split_directory = _find_split_directory(directory, split)
        if not split_directory:
            continue
        files = list_image_files(split_directory)
        for file in files:
            _check_good_directory(file, split_directory)
        images, masks = separate_masks(files, split_directory)
        samples = [_create_sample(image, root, split_directory, split, category) for image in images]
        if split == "test":  # splits reuse file names, so the masks beside them belong to the test split
            masks = list_image_files(*filter_subdirectories(directory, *MASK_NAMES, *ANNOTATION_NAMES)) + masks
            test_directories.append(split_directory)
        attach_masks(listing, SampleIndex(samples, directory, [split_directory]), masks)
        category_samples += samples
    attach_annotations(listing, SampleIndex(category_samples, directory, test_directories))
    listing.samples += category_samples


def _check_good_directory(file: Path, split_directory: Path) -> None:
    names = get_directory_names(file, split_directory)
    if names and names[0] in GOOD_NAMES:
        check_nested_directories(file, split_directory / file.relative_to(split_directory).parts[0], is_good=True)


def _create_sample(image: Path, root: Path, split_directory: Path, split: str, category: str) -> Sample:
    names = image.relative_to(split_directory).parts[:-1]
    if not names:
        raise UserError(f"{image}: has no label. Move it into good/ or a directory named after its defect type.")
    outer_name, inner_name = names[0], names[1] if len(names) > 1 else ""
    if outer_name.lower() in BAD_NAMES:
        check_nested_directories(image, split_directory / outer_name, is_good=False)

    sample = Sample(image, get_relative_name(image, root), normalize_label(outer_name), split, category=category)
    if split == "train":
        if sample.label != GOOD:
            raise UserError(f"{image}: only good images can be in {split_directory.name}/.")
        sample.group = inner_name if inner_name.startswith("video") else ""
    elif inner_name.lower() in GOOD_NAMES + BAD_NAMES:  # AeBAD-V puts the video before the label
        sample.label, sample.domain = normalize_label(inner_name), outer_name
    else:
        sample.domain = inner_name
        if sample.label != GOOD and could_mean_good(outer_name):
            raise UserError(
                f"{split_directory / outer_name}: the name does not state whether its images are good or defective. "
                "Move them into good/, or name the directory after their defect type."
            )
    return sample
