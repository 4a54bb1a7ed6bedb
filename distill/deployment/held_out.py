"""Keeps the images that a model was trained or calibrated on out of the test split of `distill eval`."""

import csv
from collections.abc import Collection
from dataclasses import replace

from distill.data import open_data
from distill.inference.serialization import SavedModel
from distill.runs import Run
from shards.dataset import ShardDataset
from shards.errors import UserError


def hold_out_images(run: Run, saved: SavedModel, dataset: ShardDataset, test_all_new: bool) -> list[str]:
    """Remove training and calibration images from the test split of `dataset`, and return what to tell the user.

    If `test_all_new` is true, every other image becomes a test image.
    """
    training_digests = set(saved.trained_on)
    validation_digests = _get_validation_digests(run, saved, dataset)
    calibration = saved.metadata.calibration
    calibration_digests = {*calibration.calibration_digests, *calibration.files.values(), *(validation_digests or ())}
    used_digests = training_digests | calibration_digests
    has_training_images = any(record.digest in training_digests for record in dataset.records)

    is_own_data = dataset.hash == run.state["data_hash"]
    if dataset.validates_on_training_images and not is_own_data:
        _remove_validation_copies(dataset)
    if is_own_data and saved.config.init and validation_digests:  # as in training, without the images of --init
        _move_images(dataset, "val", "train", {r.digest for r in dataset.get_split("val")} - validation_digests, "")

    notes = []
    if test_all_new:
        dataset.records = [replace(record, split="test") for record in dataset.records]
    for split in ("test",) if is_own_data else ("val", "test"):
        notes += _move_images(dataset, split, "train", training_digests, "the model was trained on")
    notes += _move_images(dataset, "test", "val", calibration_digests, "were used for validation or calibration")
    if validation_digests is None:
        notes += _hold_out_unknown_images(run, dataset, has_training_images)
    if test_all_new:
        _list_leaks(dataset)
    elif count := sum(record.digest not in used_digests for record in dataset.get_split("train")):
        notes.append(f"Left out {count} new images, because they are in the data's train split.")
    return notes


def _remove_validation_copies(dataset: ShardDataset) -> None:
    """Undo `fill_validation_split`, so that no image is scored twice."""
    training_names = {record.name for record in dataset.get_split("train")}
    dataset.records = [r for r in dataset.records if r.split != "val" or r.name not in training_names]
    dataset.validates_on_training_images = False


def _move_images(dataset: ShardDataset, split: str, new_split: str, digests: Collection[str], reason: str) -> list[str]:
    """Move the images of `split` that have one of `digests` to `new_split`. Return a note if there are any."""
    names = {record.name for record in dataset.get_split(split) if record.digest in digests}
    dataset.records = [replace(r, split=new_split) if r.name in names else r for r in dataset.records]
    dataset.leaks = [(image, duplicate) for image, duplicate in dataset.leaks if image.name not in names]
    return [f"Left out of the {split} split: {len(names)} images that {reason}."] if names else []


def _get_validation_digests(run: Run, saved: SavedModel, dataset: ShardDataset) -> set[str] | None:
    """Return the digests of the run's validation images, or None if they are neither stored nor recoverable."""
    if (stored_digests := saved.metadata.calibration.validation_digests) is not None:
        return set(stored_digests)
    expected_hash = run.state["data_hash"]
    if dataset.hash != expected_hash:
        try:
            dataset = open_data(saved.config, expected_hash)
        except UserError, OSError:
            return None
    return {record.digest for record in dataset.get_split("val")} if dataset.hash == expected_hash else None


def _hold_out_unknown_images(run: Run, dataset: ShardDataset, has_training_images: bool) -> list[str]:
    """Data that contains the training images may contain the validation images, so only known test images remain."""
    note = "This run did not record its validation images, and its data has moved or changed."
    if not has_training_images:
        return [f"{note} No training image is in this data, but validation images could not be checked for."]
    predictions_file, test_names = run.directory / "predictions.csv", set()
    if predictions_file.is_file():
        with predictions_file.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
            test_names = {row["path"].removeprefix("./") for row in csv.DictReader(file)}
    good_records = [record for record in dataset.get_split("test") if record.is_good]
    digests = {record.digest for record in good_records if record.name not in test_names}
    notes = _move_images(dataset, "test", "val", digests, "may have set the threshold")
    return [note, *notes] if notes else []


def _list_leaks(dataset: ShardDataset) -> None:
    """Set `dataset.leaks` to the test images that show the part of a training or validation image."""
    seen_by_part = {record.part: record for split in ("val", "train") for record in dataset.get_split(split)}
    test_records = dataset.get_split("test")
    dataset.leaks = [(record, seen_by_part[record.part]) for record in test_records if record.part in seen_by_part]
