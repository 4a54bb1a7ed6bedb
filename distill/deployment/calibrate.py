"""`distill calibrate`: sets a new threshold for a trained model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from distill.deployment.calibrator import Calibrator
from distill.deployment.good_images import LabeledFiles, list_labeled_files
from distill.inference.detector import Detector
from distill.inference.exports import list_export_files
from distill.inference.serialization import SavedModel
from distill.inference.threshold import Calibration
from distill.runs import Run
from distill.signals import StopRequest
from shards.errors import UserError
from shards.files import atomic_write, create_numbered_directory, lock_directory, remove_path, write_text

MAX_REFUSAL_NOTE_COUNT = 5


def recalibrate(
    run: Run,
    inputs: Sequence[Path],
    rate: float | None,
    category: str | None = None,
    miss_rate: float | None = None,
    threshold: float | None = None,
) -> list[str]:
    """Set the run's threshold to `threshold`, or for `miss_rate` or the false-alarm `rate`. Return the lines to print.

    For a pooled model, only the thresholds of the images' categories change. Without images, that of `category`
    changes, or else all.
    """
    model_file = run.require_model()
    files = list_labeled_files(inputs, with_defects=miss_rate is not None)
    if inputs and not (files.defects if miss_rate else files.good):
        cause = f"No {'defective' if miss_rate else 'good'} image was given."
        raise _create_refusal(cause, files)
    with lock_directory(run.directory):
        saved = SavedModel.load(model_file)
        previous = saved.metadata.calibration
        if category and not previous.by_category and category != run.state.get("category"):
            raise UserError(f"{run.directory}: has one threshold, and none for the category '{category}' alone.")
        detector = Detector(saved.metadata, saved.scorer.score, saved.scorer.batch_size)
        good_files, defect_files = (_group_files(detector, paths, category) for paths in (files.good, files.defects))
        if inputs:
            categories = list(good_files | defect_files)
        elif category:
            categories = [detector.choose_category(None, category)]
        else:
            categories = [name for name, _ in previous.list_calibrations()]

        updates, lines = {}, [*files.left_out_lines, *files.defect_lines]
        digests = {*previous.calibration_digests, *previous.files.values()}
        for name in categories:
            calibrator = Calibrator(detector, set(saved.trained_on), name)
            good_paths = good_files.get(name, [])
            try:
                if threshold is not None:
                    updates[name] = calibrator.set_threshold(good_paths, threshold)
                elif miss_rate is not None:
                    updates[name] = calibrator.fit_miss_rate(good_paths, defect_files.get(name, []), miss_rate)
                else:
                    updates[name] = calibrator.fit_false_alarm_rate(good_paths, rate)
            except UserError as error:
                raise _create_refusal(str(error), files) from None
            lines += calibrator.lines
            digests |= calibrator.used_digests
        calibration = previous.replace_thresholds(updates).model_copy(update={"calibration_digests": sorted(digests)})
        archive = replace_calibration(run, saved, calibration)
    return [
        *lines,
        calibration.describe(),
        f"The previous calibration and its exports, if any, are in {archive}.",
        "metrics.json and report.html describe the threshold of training; `distill eval` reports on the new one.",
    ]


def _create_refusal(cause: str, files: LabeledFiles) -> UserError:
    return UserError(" ".join([cause, *files.left_out_lines[:MAX_REFUSAL_NOTE_COUNT], "Nothing was changed."]))


def _group_files(detector: Detector, paths: Sequence[str], category: str | None) -> dict[str | None, list[str]]:
    paths_by_category: dict[str | None, list[str]] = {}
    for path in paths:
        paths_by_category.setdefault(detector.choose_category(path, category), []).append(path)
    return paths_by_category


def replace_calibration(run: Run, saved: SavedModel, calibration: Calibration) -> Path:
    """Store `calibration` in the locked `run`. Return the directory that has the previous one and its exports.

    The new model file is complete before anything moves, and a failure moves the exports back.
    """
    previous = saved.metadata.calibration
    updated = replace(saved, metadata=saved.metadata.model_copy(update={"calibration": calibration}))
    with ExitStack() as signals, ExitStack() as rollback:
        with atomic_write(run.model_file) as new_model_file:
            try:
                updated.save(new_model_file)
            except UserError as error:
                raise UserError(str(error).replace(str(new_model_file), str(run.model_file))) from None
            signals.enter_context(StopRequest().handle_signals("SIGINT", "SIGTERM"))  # only renames remain
            if not (archives := run.directory / "calibrations").exists():
                rollback.callback(remove_path, archives)
            archive = create_numbered_directory(archives, "previous")
            rollback.callback(remove_path, archive)
            write_text(archive / "calibration.json", previous.model_dump_json(indent=1))
            # The exports move first, so that an old export is never beside the new threshold.
            for export in list_export_files(run.directory):
                rollback.callback(export.rename(archive / export.name).rename, export)
        rollback.pop_all()
    return archive
