"""The `annotated` layout: an export of a labeling tool, in which the annotations determine the labels."""

from pathlib import Path

from shards.errors import UserError
from shards.samples import GOOD, Listing, Sample
from shards.sources.annotations.registry import identify_format, read_annotation
from shards.sources.common import (
    BAD_NAMES,
    RUNS_DIRECTORY_NAME,
    SPLIT_NAMES,
    get_directory_names,
    get_relative_name,
    list_image_files,
    split_words,
)
from shards.sources.inventory import format_examples
from shards.sources.matching import SampleIndex, attach_annotations
from shards.sources.sidecars import separate_masks

MIXED_LABEL = "combined"


def read_annotated(root: Path) -> Listing | None:
    files = [file for file in list_image_files(root) if get_directory_names(file, root)[:1] != (RUNS_DIRECTORY_NAME,)]
    images, _ = separate_masks(files, root)
    listing = Listing("annotated", [Sample(image, get_relative_name(image, root), None) for image in images])
    attach_annotations(listing, SampleIndex(listing.samples, root))
    if not any(sample.masks for sample in listing.samples):
        return None

    _exclude_unannotated_images(listing, root)
    for sample in listing.samples:
        sample.label = _get_label(sample, root)
    _assign_splits(listing.samples, root)
    return listing


def _exclude_unannotated_images(listing: Listing, root: Path) -> None:
    """Keep an image without an annotation only where the format defines it as good, which YOLO does."""
    formats = {sample.image.parent: identify_format(sample.masks[0]) for sample in listing.samples if sample.masks}
    unannotated_samples = [sample for sample in listing.samples if not sample.masks]
    if names := [sample.name for sample in unannotated_samples if formats.get(sample.image.parent) == "labelme"]:
        raise UserError(
            f"{root}: images without a LabelMe file ({format_examples(names)}) can be good or not yet annotated. "
            "Move the good images into good/, and the defective ones with their JSON files into bad/."
        )
    for sample in unannotated_samples:
        if formats.get(sample.image.parent) != "yolo":
            listing.exclusion_reasons[sample.image] = "not annotated, so its label is unknown"
    listing.samples = [sample for sample in listing.samples if sample.image not in listing.exclusion_reasons]


def _get_label(sample: Sample, root: Path) -> str:
    class_names = {name for path in sample.masks for name in read_annotation(path, sample.image).class_names}
    if class_names:
        return (class_names.pop() or "defect") if len(class_names) == 1 else MIXED_LABEL
    return "bad" if any(name in BAD_NAMES for name in get_directory_names(sample.image, root)) else GOOD


def _assign_splits(samples: list[Sample], root: Path) -> None:
    """Keep the export's split of the good images, and put every defect in the test split."""
    good_samples = [sample for sample in samples if sample.label == GOOD]
    splits = [_find_split(sample, root) for sample in good_samples]
    if set(splits) <= {None} or set(splits) == {"train"}:
        return
    if None in splits:
        raise UserError(
            f"{good_samples[splits.index(None)].image}: is in no split, but other images are. "
            "Move it below train/, val/ or test/."
        )
    has_test_split = "test" in splits  # otherwise val/ is the split that the export holds out for evaluation
    for sample in samples:
        sample.split = "test"
    for sample, split in zip(good_samples, splits):
        if split == "train" or has_test_split:
            sample.split = split


def _find_split(sample: Sample, root: Path) -> str | None:
    """Return the split that the image's directories name, or else its COCO file, such as instances_val.json."""
    coco_names = [path.stem for path in sample.masks if identify_format(path) == "coco"]
    words = (word for name in (*get_directory_names(sample.image, root), *coco_names) for word in split_words(name))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
