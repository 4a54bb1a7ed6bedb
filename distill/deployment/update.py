"""`distill update`: writes a new run that has learned from false alarms and missed defects."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from distill.deployment.calibration_files import predict_files
from distill.deployment.corrections import Corrector
from distill.deployment.refit import apply_origin, refit_threshold, score_calibration_files
from distill.deployment.update_photos import Photo, read_photos
from distill.evaluation.audit import GoodImage
from distill.evaluation.calibration import fit_defects
from distill.inference.detector import Detector
from distill.inference.input_checks import InputReference
from distill.inference.input_statistics import measure_input
from distill.inference.metadata import ModelMetadata
from distill.inference.prediction import Prediction
from distill.inference.serialization import SavedModel
from distill.inference.threshold import Calibration
from distill.models.holdout import get_image_id
from distill.models.memory import Memory
from distill.runs import Run
from shards.errors import UserError
from shards.files import atomic_write, read_text, require_empty_directory, write_csv, write_text
from shards.parallel import track_progress

COLUMNS = ("path", "label", "score_before", "threshold_before", "held_out_score", "threshold")


def update_run(run: Run, source: Path, output_directory: Path, category: str | None = None) -> list[str]:
    """Write the updated copy of `run` to `output_directory`, and return the lines to print."""
    require_empty_directory(output_directory)
    saved = SavedModel.load(run.require_model())
    if not isinstance(saved.scorer.model, Memory):
        raise UserError(
            f"{run.directory}: is a {saved.config.arch} model, and only memory models can be updated. "
            f"Add the good photos to its data, and run `distill train --init {run.directory}`."
        )
    detector = Detector(saved.metadata, saved.scorer.score, saved.scorer.batch_size)
    photos, lines = read_photos(source, detector, category)
    before = _predict_photos(detector, photos)
    lines += [warning for prediction in before.values() for warning in prediction.warnings]
    if blank_photos := [photo for photo, prediction in before.items() if "blank" in prediction.input_faults]:
        lines += [f"Left out {photo.path}: a blank frame." for photo in blank_photos]
        photos = [photo for photo in photos if photo not in blank_photos]
    if not photos:
        raise UserError(f"{source}: has only blank frames.")

    with saved.scorer.inference():
        scores, calibration = _learn(saved, detector, photos, lines)
    metadata = saved.metadata.model_copy(update={"calibration": calibration})
    metadata = _accept_inputs(
        metadata, [photo for photo in photos if photo.is_good and before[photo].input_faults], lines
    )
    updated = replace(saved, metadata=metadata, trained_on={*saved.trained_on, *(photo.digest for photo in photos)})
    rows = [
        (str(photo.path), "good" if photo.is_good else "bad", before[photo].score, before[photo].threshold)
        + (scores[photo], calibration.get_threshold(photo.category))
        for photo in photos
    ]
    with atomic_write(output_directory) as directory:
        new_run = Run(directory)
        updated.save(new_run.model_file)
        write_text(new_run.config_file, read_text(run.config_file))
        new_run.update_state(**run.state | {"updated_from": saved.metadata.model_id})
        write_csv(directory / "update.csv", COLUMNS, rows)
    lines += _describe_errors(photos, before, scores, calibration)
    return [*lines, calibration.describe(), f"Wrote {output_directory}. `distill eval` scores it on other images."]


def _predict_photos(detector: Detector, photos: Sequence[Photo]) -> dict[Photo, Prediction]:
    predictions: dict[Photo, Prediction] = {}
    for category in {photo.category for photo in photos}:
        group = [photo for photo in photos if photo.category == category]
        results = predict_files(detector, [str(photo.path) for photo in group], category)
        predictions |= {photo: _without_pixels(result) for photo, result in zip(group, results, strict=True)}
    return {photo: predictions[photo] for photo in photos}


def _without_pixels(prediction: Prediction) -> Prediction:
    return replace(prediction, canvas_map=prediction.canvas_map[:0].copy(), canvas=None)


def _learn(
    saved: SavedModel, detector: Detector, photos: Sequence[Photo], lines: list[str]
) -> tuple[dict[Photo, float], Calibration]:
    """Change the model of `saved`. Return each photo's score without its own part, and the new calibration."""
    corrector, calibration = Corrector(saved), saved.metadata.calibration
    good_digests = {category: each.part_by_digest.keys() for category, each in calibration.list_calibrations()}
    calibration_digests, stored_ids = set().union(*good_digests.values()), corrector.get_good_image_ids()
    defects = [photo for photo in photos if not photo.is_good]
    if mislabeled := [p for p in defects if get_image_id(p.digest) in stored_ids or p.digest in calibration_digests]:
        corrector.drop_photos(mislabeled)
        lines += [
            f"{photo.path}: the model or its threshold had been fitted to this image, which no longer counts as good."
            for photo in mislabeled
        ]
    corrector.add_good_photos([photo for photo in photos if photo.is_good])
    measurements = {photo: corrector.measure_photo(photo) for photo in track_progress(photos, "Scoring", len(photos))}

    defect_digests = {photo.digest for photo in defects}
    good_ids = {name: set(map(get_image_id, digests - defect_digests)) for name, digests in good_digests.items()}
    visible_defects = {photo: measurements[photo] for photo in defects if len(measurements[photo].prototypes)}
    lines += [
        f"{photo.path}: gets no weight, because its mask marks no pixel that the model scores."
        for photo in defects
        if photo not in visible_defects
    ]
    defect_scores = corrector.fit_head(visible_defects, good_ids)
    if defect_scores:
        lines.append("The defects have weight, because each is ranked higher after learning from the others.")
    elif defects:
        lines.append(
            "The defects have no weight, because learning from some did not rank the others higher. "
            "Give more parts with the same kinds of defect, or lower the threshold with `distill calibrate`."
        )
    scores = {photo: corrector.score_measurement(measurements[photo]) for photo in photos} | (defect_scores or {})
    if defect_scores or mislabeled:
        calibration = _refit_thresholds(detector, corrector.score_holdout(), scores)
    return scores, calibration


def _refit_thresholds(
    detector: Detector, score_by_id: dict[int, float], photo_scores: dict[Photo, float]
) -> Calibration:
    """Fit each threshold again. A calibration file that is also a photo counts with its held-out score."""
    calibration, updates = detector.metadata.calibration, {}
    score_by_digest = {photo.digest: score for photo, score in photo_scores.items()}
    defect_digests = {photo.digest for photo in photo_scores if not photo.is_good}

    def score_files(source: Calibration, category: str | None) -> list[GoodImage]:
        images = score_calibration_files(detector, source, category)
        return [replace(image, score=score_by_digest.get(image.digest, image.score)) for image in images]

    for category, previous in calibration.list_calibrations():
        files = {path: digest for path, digest in previous.files.items() if digest not in defect_digests}
        previous = previous.model_copy(update={"files": files})
        images = (
            score_files(previous, category)
            if files
            else [
                GoodImage("", digest, part, "", score_by_id[get_image_id(digest)])
                for digest, part in previous.part_by_digest.items()
                if get_image_id(digest) in score_by_id and digest not in defect_digests
            ]
        )
        if not images:
            scope = f" of {category}" if category else ""
            raise UserError(f"No good image{scope} remains for the threshold. Run `distill calibrate` on some first.")
        fitted = refit_threshold(images, previous.requested_rate, previous)
        if (defects := previous.defects) and not defect_digests.isdisjoint(defects.files.values()):
            # The model is now fitted to these files, so an export or a later update must not score them again.
            threshold = -fit_defects(score_files(defects, category), defects.requested_rate).threshold
            updates[category] = fitted.with_manual_threshold(threshold)
        else:
            updates[category] = apply_origin(fitted, previous, detector, category)
    return calibration.replace_thresholds(updates)


def _accept_inputs(metadata: ModelMetadata, photos: Sequence[Photo], lines: list[str]) -> ModelMetadata:
    """Make the input checks accept images like the good `photos`, which they rejected."""
    for category in {photo.category for photo in photos}:
        canvases = (photo.read_canvas(metadata) for photo in photos if photo.category == category)
        reference = InputReference.fit([measure_input(canvas, metadata.geometry) for canvas in canvases])
        metadata = metadata.with_input_reference(reference, category)
    if photos:
        lines.append(f"The input checks now accept images like the {len(photos)} good photos that they rejected.")
    return metadata


def _describe_errors(
    photos: Sequence[Photo], before: dict[Photo, Prediction], scores: dict[Photo, float], calibration: Calibration
) -> list[str]:
    lines = ["Errors before -> after. Each photo is scored as if its own part had not been given:"]
    for name, is_good in (("false alarms", True), ("missed defects", False)):
        if group := [photo for photo in photos if photo.is_good == is_good]:
            old_count = sum((before[photo].score > before[photo].threshold) == is_good for photo in group)
            new_count = sum(calibration.is_defect(scores[photo], photo.category) == is_good for photo in group)
            lines.append(f"  {name}: {old_count} -> {new_count} of {len(group)}")
    return lines
