"""Fits one threshold of a trained model to image files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from distill.deployment.calibration_files import CandidateFile, Selection, predict_files, select_files
from distill.evaluation.audit import GoodImage, audit_images
from distill.evaluation.calibration import fit_defects, fit_threshold, get_file_digests
from distill.inference.detector import Detector
from distill.inference.input_checks import Faults, InputReference, find_faults
from distill.inference.threshold import Calibration, get_min_part_count
from shards.errors import UserError

MAX_FAULT_FRACTION = 0.05  # if more good images than this, and several, fail the input checks, conditions have changed
FITTED_FIELDS = (
    "threshold",
    "requested_rate",
    "supported_rate",
    "images",
    "parts",
    "threshold_image",
    "origin",
    "defects",
)


@dataclass
class Calibrator:
    detector: Detector
    training_digests: Collection[str]
    category: str | None
    lines: list[str] = field(default_factory=list)  # for the user
    used_digests: set[str] = field(default_factory=set)

    @property
    def previous(self) -> Calibration:
        return self.detector.metadata.calibration.select_category(self.category)

    @property
    def scope(self) -> str:
        return f" of {self.category}" if self.category else ""

    def fit_false_alarm_rate(self, good_paths: Sequence[str], rate: float | None) -> Calibration:
        """Without `good_paths`, use the stored scores of the good parts."""
        rate = rate or self.previous.requested_rate
        if not good_paths:
            return self._report_change(self._fit_stored_scores(rate))
        selection = self._select(good_paths)
        self._require_parts(selection, rate, "false-alarm", "good")
        return self._report_change(self._fit_good_files(selection.candidates, rate))

    def fit_miss_rate(self, good_paths: Sequence[str], defect_paths: Sequence[str], rate: float) -> Calibration:
        selection = self._select(defect_paths)
        references = self.detector.metadata.get_input_references(self.category)
        blank_paths = [
            file.path for file in selection.candidates if "blank" in find_faults(references, file.statistics)
        ]
        self.lines += [f"Left out {path}: a blank frame." for path in blank_paths]
        selection = replace(selection, candidates=[f for f in selection.candidates if f.path not in blank_paths])
        self._require_parts(selection, rate, "miss", "defective")
        defects = fit_defects(self._score(selection.candidates), rate)
        return self._report_change(self._measure_good_parts(good_paths).with_miss_rate(defects))

    def set_threshold(self, good_paths: Sequence[str], threshold: float) -> Calibration:
        return self._report_change(self._measure_good_parts(good_paths).with_manual_threshold(threshold))

    def _measure_good_parts(self, good_paths: Sequence[str]) -> Calibration:
        """Return a calibration whose reference scores are those of `good_paths`, or the stored ones if they are few."""
        selection, previous = self._select(good_paths), self.previous
        stored_count = len(previous.reference_scores) if previous.has_held_out_scores else 0
        if not selection.candidates:
            return previous
        if selection.part_count >= min(stored_count, previous.min_part_count):
            return self._fit_good_files(selection.candidates, previous.requested_rate)
        self.lines.append(
            f"Left out the {len(selection.candidates)} good images{self.scope}, because the stored scores of "
            f"{stored_count} good parts give a more precise false-alarm rate."
        )
        return previous

    def _fit_stored_scores(self, rate: float) -> Calibration:
        previous, required_count = self.previous, get_min_part_count(rate)
        scores = previous.reference_scores if previous.has_held_out_scores else []
        if len(scores) < required_count:
            raise UserError(
                f"A false-alarm rate of {rate:.1%} needs {required_count} good parts{self.scope}, but the run has "
                f"stored the scores of {len(scores)}. Give new good images."
            )
        fitted = Calibration.fit(scores, rate)
        return previous.model_copy(update={name: getattr(fitted, name) for name in FITTED_FIELDS})

    def _select(self, paths: Sequence[str]) -> Selection:
        selection = select_files(paths, self.detector.metadata, self.training_digests)
        self.lines += selection.describe_left_out()
        return selection

    def _require_parts(self, selection: Selection, rate: float, rate_name: str, label: str) -> None:
        image_count, required_count = len(selection.candidates), get_min_part_count(rate)
        if selection.part_count < required_count:
            shots = f", in {image_count} images" if selection.part_count < image_count else ""
            raise UserError(
                f"A {rate_name} rate of {rate:.1%} needs {required_count} {label} parts{self.scope} that the model has "
                f"not trained on, but there are {selection.part_count}{shots} ({selection.count_left_out()} left out)."
            )

    def _score(self, files: Sequence[CandidateFile]) -> list[GoodImage]:
        self.used_digests |= {file.summary.digest for file in files}
        images = []
        predictions = predict_files(self.detector, [file.path for file in files], self.category)
        for file, prediction in zip(files, predictions, strict=True):
            self.lines += prediction.warnings[len(prediction.input_faults) :]  # the input checks may yet change
            images.append(file.with_score(prediction.score))
        return images

    def _fit_good_files(self, files: Sequence[CandidateFile], rate: float) -> Calibration:
        images = audit_images(self._score(files))
        accepted_files = [file for file, image in zip(files, images) if not image.exclusion]
        fields = {"files": get_file_digests(images), "input_reference": self._fit_input_reference(accepted_files)}
        calibration = fit_threshold(images, rate).model_copy(update=fields)
        self.lines += calibration.describe_exclusions()
        return calibration

    def _fit_input_reference(self, files: Sequence[CandidateFile]) -> InputReference | None:
        """Return a reference for the good `files`, unless they fit that of the training images."""
        references = self.detector.metadata.get_training_references(self.category)
        faults_by_path, reference = _find_file_faults(references, files), None
        if not references or len(faults_by_path) > max(1, MAX_FAULT_FRACTION * len(files)):
            reference = InputReference.fit([file.statistics for file in files], [file.part for file in files])
            if faults_by_path:
                codes = sorted({code for faults in faults_by_path.values() for code in faults})
                self.lines.append(
                    f"{len(faults_by_path)} of {len(files)} good images{self.scope} fail the input checks "
                    f"({', '.join(codes)}). From now on, the checks also accept images like these."
                )
            faults_by_path = _find_file_faults([*references, reference], files)
        self.lines += [f"{path}: {text}" for path, faults in faults_by_path.items() for text in faults.values()]
        return reference

    def _report_change(self, calibration: Calibration) -> Calibration:
        """Add a line on the new `calibration`, and return it."""
        image = calibration.threshold_image
        value = f"the score of {image}" if image else f"{calibration.threshold:.3f}"
        self.lines.append(f"The threshold{self.scope} was {self.previous.threshold:.3f}, and is now {value}.")
        return calibration


def _find_file_faults(references: Sequence[InputReference], files: Sequence[CandidateFile]) -> dict[str, Faults]:
    return {file.path: faults for file in files if (faults := find_faults(references, file.statistics))}
