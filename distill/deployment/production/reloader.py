"""Follows a model's file, and replaces the detector when a new version has loaded and scored a test image."""

import ctypes
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from distill.inference.detector import Detector, load, require_finite
from distill.runs import Run
from shards.dataset import POOLED

CHECK_INTERVAL_SECONDS = 0.5
RETRY_INTERVAL_SECONDS = 60  # after a failure, whose cause may be temporary

type FileSignature = tuple[int, ...] | None


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes if the file is written or replaced, or a link in `path` is re-pointed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def release_free_memory() -> None:
    """glibc keeps the memory of a freed model, so the process would grow with each of the first switches."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


class ModelReloader:
    """Loads on a background thread. Only the thread that scores calls `poll`, so a switch is between two batches."""

    def __init__(self, path: Path, category: str | None) -> None:
        self.path, self.category = path, category
        self._attempted_signature = self._previous_signature = self._get_signature()
        self.detector = load(path)
        self._verify(self.detector)
        self.error: str | None = None  # why the model at `path` is not the one in use
        self._retry_at = self._check_at = 0.0
        self._has_loaded = True  # since the last check
        self._executor = ThreadPoolExecutor(1)
        self._future: Future[Detector | None] | None = None

    def poll(self) -> bool:
        """Return whether `detector` was replaced. Does not wait for the file system."""
        if self._future is None and time.monotonic() >= self._check_at:
            self._future = self._executor.submit(self._load_if_changed)
        if self._future is None or not self._future.done():
            return False
        future, self._future = self._future, None
        self._check_at = time.monotonic() + CHECK_INTERVAL_SECONDS
        try:
            if (detector := future.result()) is None:
                return False
            self._verify_categories(detector)
            self._verify(detector)
        except Exception as error:  # no fault of the new model may stop the current one
            self._report_failure(str(error) or type(error).__name__)
            return False
        self.detector, self.error = detector, None
        print(f"Switched to {describe_ids(detector)}.", detector.metadata.calibration.describe(), sep="\n", flush=True)
        return True

    def _get_signature(self) -> FileSignature:
        return get_file_signature(Run(self.path).model_file if self.path.is_dir() else self.path)

    def _load_if_changed(self) -> Detector | None:
        """A file is loaded once it is the same in two consecutive checks, so that a copy in progress is not."""
        if self._has_loaded:
            self._has_loaded = False
            release_free_memory()
        signature = self._get_signature()
        is_stable, self._previous_signature = signature == self._previous_signature, signature
        is_retry_due = self.error is not None and time.monotonic() >= self._retry_at
        if not is_stable or (signature == self._attempted_signature and not is_retry_due):
            return None
        self._attempted_signature, self._has_loaded = signature, True
        return load(self.path)

    def _verify(self, detector: Detector) -> None:
        """Also warms the model up."""
        if self.category is not None:
            detector.metadata.calibration.get_threshold(self.category)
        canvas = np.random.default_rng(0).integers(0, 256, (1, *detector.metadata.geometry.canvas, 3), np.uint8)
        require_finite(*detector.backend(canvas))

    def _verify_categories(self, detector: Detector) -> None:
        """Raise `UserError` if `detector` has no threshold for images that the current one accepts."""
        if self.category is None:
            for category, _ in self.detector.metadata.calibration.list_calibrations():
                detector.metadata.calibration.get_threshold(category)

    def _report_failure(self, cause: str) -> None:
        self._retry_at = time.monotonic() + RETRY_INTERVAL_SECONDS
        if cause != self.error:
            print(f"Keeping {describe_ids(self.detector)}. {cause}", file=sys.stderr, flush=True)
        self.error = cause


def describe_ids(detector: Detector) -> str:
    return f"model {detector.model_id}, calibration {detector.calibration_id}"


def describe_model(detector: Detector, category: str | None) -> list[str]:
    """Return the lines that a command prints before it scores any image."""
    calibration = detector.metadata.calibration
    lines = [f"Model {detector.model_id}. {calibration.describe()}"]
    if detector.metadata.config["data"].get("category") == POOLED and not calibration.by_category:
        lines.append("This pooled model has a single threshold. Train it again to get one for each category.")
    if category is not None and not calibration.by_category:
        lines.append("--category has no effect, because this model has one threshold for all images.")
    if detector.metadata.is_demo:
        lines.append("This model was trained on generated parts.")
    return lines
