"""Fits a calibration again, to another model's scores of the same images: an INT8 export's, or a retrained one's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from distill.deployment.calibration_files import predict_files
from distill.deployment.evaluate import load_split
from distill.evaluation.audit import GoodImage
from distill.evaluation.calibration import fit_defects, fit_threshold
from distill.evaluation.evaluator import score_split
from distill.evaluation.results import SplitResults
from distill.inference.detector import Detector
from distill.inference.threshold import Calibration
from shards.dataset import Record, ShardDataset
from shards.errors import UserError
from shards.images import decode_image, hash_pixels
from shards.loader import ResizedImageDataset

type SplitScorer = Callable[[ResizedImageDataset], SplitResults]
type ScoredRow = tuple[str, str, float]  # name, digest and score

RETAINED_FIELDS = ("files", "excluded", "is_fallback", "is_in_sample", "input_reference")


def verify_calibration_files(calibration: Calibration) -> list[str]:
    """Return the good files of one threshold. Raise `UserError` if one, or a defect file, is missing or changed."""
    defect_files = calibration.defects.files if calibration.defects else {}
    for file, expected_digest in (calibration.files | defect_files).items():
        if not Path(file).is_file() or hash_pixels(decode_image(Path(file))) != expected_digest:
            raise UserError(f"{file}: set the threshold, but has moved or changed. Run `distill calibrate` again.")
    return list(calibration.files)


def require_calibration_images(calibration: Calibration, dataset: ShardDataset) -> None:
    """Raise `UserError` unless `refit_calibration` will find every image, as a file or in `dataset`."""
    digests = {record.digest for split in ("train", "val") for record in dataset.get_split(split)}
    for _, each in calibration.list_calibrations():
        if not verify_calibration_files(each) and (missing_digests := each.part_by_digest.keys() - digests):
            raise UserError(
                f"{len(missing_digests)} of the {each.images} images that set the threshold are not in the data. "
                "Run `distill calibrate` on good images first."
            )


def refit_calibration(
    detector: Detector,
    calibration: Calibration,
    validation_images: ResizedImageDataset,
    rates: Mapping[str | None, float] | None = None,
    score_held_out: SplitScorer | None = None,
) -> Calibration:
    """Fit each threshold of `calibration` again, to `detector`'s scores of the same images and parts.

    `rates` gives other false-alarm rates by category. `score_held_out` scores a split without each image's own part,
    and is required for a model that supports holdout.
    """
    require_calibration_images(calibration, validation_images.dataset)
    scored = _score_dataset(detector, calibration, validation_images, score_held_out)
    updates = {}
    for category, previous in calibration.list_calibrations():
        rows = _score_files(detector, previous, category) or [
            (record.name, record.digest, score)
            for record, score in scored
            if record.is_good and (category in (None, record.category) or previous.is_fallback)
        ]
        rate = (rates or {}).get(category, previous.requested_rate)
        refitted = refit_threshold(_assign_parts(rows, previous), rate, previous)
        updates[category] = apply_origin(refitted, previous, detector, category)
    return calibration.replace_thresholds(updates)


def refit_threshold(images: Sequence[GoodImage], rate: float, previous: Calibration) -> Calibration:
    """Return `fit_threshold` of `images`, with the fields of `previous` that do not depend on their scores."""
    return fit_threshold(images, rate).model_copy(update={name: getattr(previous, name) for name in RETAINED_FIELDS})


def score_calibration_files(detector: Detector, calibration: Calibration, category: str | None) -> list[GoodImage]:
    """Return `detector`'s scores of the files that `distill calibrate` got."""
    verify_calibration_files(calibration)
    return _assign_parts(_score_files(detector, calibration, category), calibration)


def apply_origin(fitted: Calibration, previous: Calibration, detector: Detector, category: str | None) -> Calibration:
    """Give `fitted` the manual threshold of `previous`, or its miss rate on `detector`'s scores of its defect files."""
    if defects := previous.defects:
        images = score_calibration_files(detector, defects, category)
        return fitted.with_miss_rate(fit_defects(images, defects.requested_rate))
    return fitted.with_manual_threshold(previous.threshold) if previous.origin == "manual" else fitted


def _score_dataset(
    detector: Detector,
    calibration: Calibration,
    validation_images: ResizedImageDataset,
    score_held_out: SplitScorer | None,
) -> list[tuple[Record, float]]:
    """Score the splits whose images set a threshold."""
    from_dataset = [each for _, each in calibration.list_calibrations() if not each.files]
    if not from_dataset:
        return []
    dataset, splits = validation_images.dataset, [validation_images]
    digests = {digest for each in from_dataset for digest in each.part_by_digest}
    if digests - {record.digest for record in validation_images.records}:
        if score_held_out is None:
            raise ValueError("Training images set the threshold, so score_held_out is required.")
        splits.append(load_split(detector.metadata, dataset, "train"))
    score = score_held_out or partial(score_split, detector.backend)
    # With `data.val_fraction: 0`, the validation records are copies of training records.
    return list({pair[0].name: pair for images in splits for pair in score(images).scored}.values())


def _score_files(detector: Detector, calibration: Calibration, category: str | None) -> list[ScoredRow]:
    predictions = predict_files(detector, list(calibration.files), category)
    return [(*item, each.score) for item, each in zip(calibration.files.items(), predictions, strict=True)]


def _assign_parts(rows: Sequence[ScoredRow], calibration: Calibration) -> list[GoodImage]:
    """Return the `rows` that `calibration` was fitted to."""
    parts = calibration.part_by_digest or {digest: index for index, (_, digest, _) in enumerate(rows)}  # format 1
    return [GoodImage(name, digest, parts[digest], "", score) for name, digest, score in rows if digest in parts]
