"""The prediction log: its columns, and the directory that holds it."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distill.deployment.production.frames import Frame, Result, format_time
from distill.deployment.production.table import Row, Table
from distill.inference.detector import Detector
from distill.inference.drift import DriftMonitor
from distill.inference.inputs import UNNAMED
from shards.errors import UserError
from shards.files import (
    OUTPUT_MARKER,
    check_format,
    create_numbered_directory,
    lock_directory,
    read_json,
    require_empty_directory,
    write_json,
)

FORMAT = 1  # of the marker file
SYNC_INTERVAL_SECONDS = 1
LOG_COLUMNS = (
    *("path", "score", "verdict", "warnings", "time", "sha256", "threshold", "model_id", "calibration_id"),
    *("category", "file_time", "frame", "video_seconds", "is_last_frame"),
)
OUTPUT_NAMES = (
    *("predictions.csv", "predictions.jsonl", "boxes.csv", "skipped.csv", "overlays", "masks"),
    *("report.html", ".previews"),
)


class RowBuilder:
    """Converts the results of one detector to rows, and monitors them for drift."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.drift_monitor = DriftMonitor(detector.metadata.calibration)
        self._ids = {"model_id": detector.model_id, "calibration_id": detector.calibration_id}

    def build_row(self, frame: Frame, result: Result) -> tuple[Row, list[str]]:
        """Return the row, and its warnings or its error without the frame's name."""
        row: dict[str, Any] = dict.fromkeys(LOG_COLUMNS) | self._ids
        row |= {"path": frame.name, "time": format_time(time.time()), "sha256": frame.sha256}
        row |= {"file_time": frame.file_time, "frame": frame.index, "video_seconds": frame.video_seconds}
        row["is_last_frame"] = frame.is_last_frame
        if isinstance(result, UserError):
            row["verdict"], messages = "error", [str(result)]
        else:
            row |= {"score": result.score, "verdict": result.verdict}
            row |= {"threshold": result.threshold, "category": result.category}
            messages = [*result.warnings, *frame.warnings]
            was_drifting = result.category in self.drift_monitor.warnings
            if drift_warning := self.drift_monitor.update(result):
                messages.append(drift_warning)
                if not was_drifting:
                    print(drift_warning, file=sys.stderr, flush=True)
        warnings = [message.removeprefix(f"{frame.name or UNNAMED}: ") for message in messages]
        return row | {"warnings": " ".join(warnings)}, warnings


def open_log(directory: Path, log_format: str) -> Table:
    log = Table(directory / f"predictions.{log_format}", LOG_COLUMNS)
    log.repair()
    return log


def check_log_directory(directory: Path, command: str) -> dict[str, Any] | None:
    """Return the marker if `command` left `directory` unfinished. Raise `UserError` if it has any other content."""
    marker_path = directory / OUTPUT_MARKER
    marker = read_json(marker_path) if marker_path.is_file() else None
    if isinstance(marker, dict) and marker.get("command") == command and marker.get("finished") is False:
        check_format(marker_path, marker.get("format", FORMAT), FORMAT)
        return marker
    require_empty_directory(directory)
    return None


@contextmanager
def open_log_directory(directory: Path, command: str, log_format: str) -> Iterator[Path]:
    """Lock and mark the directory of a log that `command` continues after each restart.

    Yield the working directory of the first start, which the relative paths in the log start from.
    """
    check_log_directory(directory, command)
    settings = {"log_format": log_format, "working_directory": str(Path.cwd())}
    with lock_directory(directory):
        settings = (check_log_directory(directory, command) or {}).get("settings", settings)
        if settings["log_format"] != log_format:
            raise UserError(
                f"{directory}: its log has the format {settings['log_format']}. "
                f"Give --log-format {settings['log_format']}, or choose another directory with --out."
            )
        _write_marker(directory, command, False, settings)
        yield Path(settings["working_directory"])


@contextmanager
def open_batch_directory(directory: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Lock and mark the directory of a `predict` that ends. Unfinished output with the same `settings` is kept."""
    with lock_directory(directory):
        marker = check_log_directory(directory, "predict")
        if marker is not None and marker.get("settings") != settings:
            _archive_output(directory)
        _write_marker(directory, "predict", False, settings)
        yield
        _write_marker(directory, "predict", True, settings)


def _write_marker(directory: Path, command: str, is_finished: bool, settings: dict[str, Any]) -> None:
    marker = {"format": FORMAT, "command": command, "finished": is_finished, "settings": settings}
    write_json(directory / OUTPUT_MARKER, marker)


def _archive_output(directory: Path) -> None:
    paths = [directory / name for name in OUTPUT_NAMES if (directory / name).exists()]
    if not paths:
        return
    archive = create_numbered_directory(directory, "interrupted")
    for path in paths:
        path.rename(archive / path.name)
    print(f"Moved the output of an interrupted command with another model, input or option to {archive}.")
