"""Scores files into an output directory, for `predict` with and without `--watch`."""

import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from tqdm import tqdm

from distill.deployment.production.frames import Frame, Result, read_image_file, score_frames
from distill.deployment.production.history import History
from distill.deployment.production.image_writer import ImageWriter
from distill.deployment.production.log import SYNC_INTERVAL_SECONDS, RowBuilder, open_log
from distill.deployment.production.table import Table
from distill.deployment.production.video import is_video, read_video_file
from distill.inference.detector import Detector
from distill.inference.drift import WARNING_PREFIX
from distill.inference.prediction import Box, Prediction
from distill.reports.prediction_report import PredictionReport
from shards.parallel import prefetch
from shards.tiling import SMALL_SCALE

BOX_COLUMNS = ("path", *(field.name for field in fields(Box)), "time")


@dataclass(frozen=True)
class PredictOptions:
    overlays: bool = False
    masks: bool = False
    boxes: bool = False
    category: str | None = None
    log_format: str = "csv"


class FileScorer:
    """Continues the log in `directory`. A frame's row is written last, so a logged frame has all its outputs."""

    def __init__(
        self,
        detector: Detector,
        model_path: Path,
        inputs: Sequence[Path],
        directory: Path,
        options: PredictOptions,
        base_directory: Path,
    ) -> None:
        """The relative paths in the log start from `base_directory`."""
        self.options = options
        self.row_builder = RowBuilder(detector)
        self.log = open_log(directory, options.log_format)
        self.history = History(self.log.read(), base_directory)
        self.verdict_counts = Counter(row["verdict"] for row in self.log.read())
        self.report = PredictionReport(directory, detector.metadata, self.log.read(), model_path)
        input_root = Path(os.path.commonpath([(path if path.is_dir() else path.parent).resolve() for path in inputs]))
        self._image_writer = ImageWriter(input_root, directory, options.overlays, options.masks)
        self._box_table = Table(directory / "boxes.csv", BOX_COLUMNS)
        self._repair_box_table()
        self._small_scale_count, self._min_scale = 0, 1.0
        self._synced_at = time.monotonic()
        if self.verdict_counts:
            print(f"Continuing {self.log.path} after {self.verdict_counts.total():,} rows.", flush=True)

    def set_detector(self, detector: Detector) -> None:
        self.row_builder = RowBuilder(detector)
        self.report.metadata = detector.metadata

    def score_files(self, files: Iterable[str]) -> Iterator[tuple[Frame, Result]]:
        """Yield each frame of `files` that has no row yet, with its result. Pass them to `write_result`."""
        frames = (frame for frame in _read_frames(files) if not self.history.has_frame(frame))
        return score_frames(self.row_builder.detector, frames, self.options.category)

    def write_result(self, frame: Frame, result: Result) -> None:
        prediction = None
        if isinstance(result, Prediction):
            value_range = self.row_builder.detector.metadata.value_range
            prediction = result = self._image_writer.write(frame, result, value_range)
            if prediction.scale < SMALL_SCALE:
                self._small_scale_count += 1
                self._min_scale = min(self._min_scale, prediction.scale)
        row, warnings = self.row_builder.build_row(frame, result)
        if prediction and self.options.boxes:
            self._box_table.append([{**row, **asdict(box)} for box in prediction.boxes])
        self.report.add(row, prediction, is_video_frame=frame.index is not None)
        self.log.append([row])
        self.history.add(row)
        self.verdict_counts[row["verdict"]] += 1
        for warning in warnings:
            if not warning.startswith(WARNING_PREFIX):  # printed once, when the drift starts
                tqdm.write(f"{frame.name}: {warning}", sys.stderr)
        if time.monotonic() - self._synced_at > SYNC_INTERVAL_SECONDS:
            self.sync()

    def sync(self) -> None:
        self._box_table.sync()
        self.log.sync()
        self._synced_at = time.monotonic()

    def finish(self) -> None:
        """Write the report, and print the summary."""
        self.log.append([])
        if self.options.boxes:
            self._box_table.append([])
        self.sync()
        counts = self.verdict_counts
        if self._small_scale_count:
            height, width = self.row_builder.detector.metadata.geometry.canvas
            print(
                f"{self._small_scale_count} of {counts.total()} images were resized to {width}x{height} pixels at a "
                f"scale as low as {self._min_scale:.3g}. This erases small defects. To keep them, train with "
                "--set image.tiles=[ROWS,COLUMNS]."
            )
        print(f"Report: {self.report.write()}")
        errors = f", {counts['error']} error" if counts["error"] else ""
        print(f"{counts['good']} good, {counts['defect']} defect{errors}. Wrote {self.log.path}", flush=True)

    def _repair_box_table(self) -> None:
        """Remove the last frame's boxes if the process was killed before it wrote the frame's row."""
        self._box_table.repair()
        last_key, start_offset, frame_count = None, 0, 0
        for offset, box in self._box_table.read_with_offsets():
            if (key := (box["path"], box["time"])) != last_key:
                last_key, start_offset, frame_count = key, offset, frame_count + 1
        # Boxes that precede a row of the log, or several frames without any row, belong to a rotated log.
        is_rotated = frame_count > 1 and not self.verdict_counts
        if last_key and not is_rotated and all(row["time"] < last_key[1] for row in self.log.read()):
            self._box_table.truncate(start_offset)


def _read_frames(files: Iterable[str]) -> Iterator[Frame]:
    for are_videos, group in itertools.groupby(files, is_video):
        if are_videos:
            yield from itertools.chain.from_iterable(map(read_video_file, group))
        else:
            yield from prefetch(read_image_file, group)
