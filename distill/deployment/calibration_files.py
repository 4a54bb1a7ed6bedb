"""Reading and scoring of the image files that set a threshold."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distill.evaluation.audit import GoodImage
from distill.inference.detector import Detector
from distill.inference.input_statistics import InputStatistics, measure_input
from distill.inference.metadata import ModelMetadata
from distill.inference.prediction import Prediction
from shards.duplicates import ImageSummary, group_duplicates, summarize_image
from shards.errors import UserError
from shards.images import decode_image, to_rgb
from shards.parallel import prefetch, track_progress


@dataclass(frozen=True)
class CandidateFile:
    path: str
    summary: ImageSummary
    statistics: InputStatistics
    part: int = 0

    def with_score(self, score: float) -> GoodImage:
        return GoodImage(self.path, self.summary.digest, self.part, "", score, self.statistics.contrast)


@dataclass(frozen=True)
class Selection:
    """The distinct files of parts that the model did not train on, and the paths of the other files."""

    candidates: list[CandidateFile]
    training_paths: list[str]
    original_by_copy: dict[str, str]

    @property
    def part_count(self) -> int:
        return len({file.part for file in self.candidates})

    def count_left_out(self) -> str:
        return f"{len(self.training_paths)} training images and {len(self.original_by_copy)} copies"

    def describe_left_out(self) -> list[str]:
        lines = [f"  {path}: shows a part that the model was trained on." for path in self.training_paths]
        lines += [f"  {copy}: is a copy of {original}." for copy, original in self.original_by_copy.items()]
        return [f"Left out {self.count_left_out()}:", *lines] if lines else []


def select_files(paths: Sequence[str], metadata: ModelMetadata, training_digests: Collection[str]) -> Selection:
    def read_file(path: str) -> CandidateFile:
        pixels = decode_image(Path(path))
        try:
            canvas = to_rgb(pixels, metadata.value_range, metadata.geometry.canvas)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return CandidateFile(path, summarize_image(pixels), measure_input(canvas, metadata.geometry))

    by_digest: dict[str, CandidateFile] = {}
    original_by_copy = {}
    for file in track_progress(prefetch(read_file, paths), "Reading", len(paths)):
        if (original := by_digest.setdefault(file.summary.digest, file)) is not file:
            original_by_copy[file.path] = original.path
    parts = group_duplicates([file.summary for file in by_digest.values()]) if paths else []
    files = [replace(file, part=part) for file, part in zip(by_digest.values(), parts)]
    training_parts = {file.part for file in files if file.summary.digest in training_digests}
    return Selection(
        candidates=[file for file in files if file.part not in training_parts],
        training_paths=[file.path for file in files if file.part in training_parts],
        original_by_copy=original_by_copy,
    )


def predict_files(detector: Detector, paths: Sequence[str], category: str | None) -> Iterator[Prediction]:
    for result in track_progress(detector.predict_many(paths, category), "Scoring", len(paths)):
        if isinstance(result, UserError):
            raise result
        yield result
