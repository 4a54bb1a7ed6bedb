"""The scoring thread of `serve`, which takes all queued requests as one batch."""

import hashlib
import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from distill.deployment.production.frames import Frame, Result, score_frames
from distill.deployment.production.log import SYNC_INTERVAL_SECONDS, RowBuilder
from distill.deployment.production.metrics import Metrics
from distill.deployment.production.reloader import ModelReloader
from distill.deployment.production.table import Table
from shards.errors import UserError

IDLE_POLL_SECONDS = 0.1
FAILURE_SECONDS = 30  # for which a failure makes the server unhealthy, unless a later request succeeds
RESPONSE_COLUMNS = ("score", "threshold", "verdict", "category", "model_id", "calibration_id", "sha256", "time")


@dataclass(frozen=True)
class Job:
    content: bytes
    name: str
    category: str | None
    response: Future[dict[str, Any]] = field(default_factory=Future)


class Batcher:
    """Each job's row is in the log before its response is set."""

    def __init__(self, reloader: ModelReloader, log: Table) -> None:
        self.reloader, self.log = reloader, log
        self.row_builder = RowBuilder(reloader.detector)
        self.metrics = Metrics()
        self.metrics.set_model(reloader.detector)
        self.metrics.reload_error.set_function(lambda: reloader.error is not None)
        self._queue: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._stop_event = threading.Event()
        self._failure: tuple[float, str] | None = None  # the time and the cause

    @property
    def recent_failure(self) -> str | None:
        failure = self._failure
        return failure[1] if failure and time.monotonic() - failure[0] < FAILURE_SECONDS else None

    def submit(self, content: bytes, name: str, category: str | None) -> Future[dict[str, Any]]:
        job = Job(content, name, category or self.reloader.category)
        job.response.set_running_or_notify_cancel()  # prevents cancellation: a received image always gets a row
        self._queue.put(job)
        return job.response

    @contextmanager
    def run_threads(self) -> Iterator[None]:
        threads = [threading.Thread(target=target) for target in (self._score_until_stopped, self._sync_until_stopped)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            for thread in threads:
                thread.join()
            self.log.sync()

    def _sync_until_stopped(self) -> None:
        while not self._stop_event.wait(SYNC_INTERVAL_SECONDS):
            try:
                self.log.sync()
            except OSError as error:
                self._record_failure(error)

    def _score_until_stopped(self) -> None:
        while not (self._stop_event.is_set() and self._queue.empty()):
            self._process_jobs(self._take_jobs())

    def _process_jobs(self, jobs: list[Job]) -> None:
        """Give each job a response or an exception, whatever fails."""
        try:
            self._update_model()
            self._score_jobs(jobs)
        except Exception as error:
            if len(jobs) > 1:  # one image must not fail the requests of other clients
                for job in jobs:
                    if not job.response.done():
                        self._process_jobs([job])
                return
            failure = self._record_failure(error)
            for job in jobs:
                job.response.set_exception(UserError(failure))

    def _update_model(self) -> None:
        self.reloader.poll()
        if self.reloader.detector is not self.row_builder.detector:
            self.row_builder = RowBuilder(self.reloader.detector)
            self.metrics.set_model(self.reloader.detector)
            self.metrics.model_switches.inc()

    def _take_jobs(self) -> list[Job]:
        """A request never waits for others: those that arrive during one batch form the next."""
        jobs = []
        with suppress(queue.Empty):
            jobs.append(self._queue.get(timeout=IDLE_POLL_SECONDS))
            jobs += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        return jobs

    def _score_jobs(self, jobs: list[Job]) -> None:
        jobs_by_category = defaultdict(list)
        for job in jobs:
            jobs_by_category[job.category].append(job)
        for category, group in jobs_by_category.items():
            self.metrics.batch_size.observe(len(group))
            frames = (Frame(job.name, job.content, hashlib.sha256(job.content).hexdigest()) for job in group)
            for job, (frame, result) in zip(group, self._score_frames(frames, category), strict=True):
                job.response.set_result(self._log_result(frame, result))

    def _score_frames(self, frames: Iterator[Frame], category: str | None) -> Iterator[tuple[Frame, Result]]:
        detector = self.row_builder.detector
        try:
            detector.metadata.calibration.get_threshold(category)
        except UserError as error:
            category_error = UserError(f"{error} Give ?category=NAME.")
            return ((frame, category_error) for frame in frames)
        return score_frames(detector, frames, category)

    def _log_result(self, frame: Frame, result: Result) -> dict[str, Any]:
        row, warnings = self.row_builder.build_row(frame, result)
        response = {column: row[column] for column in RESPONSE_COLUMNS}
        response |= {"boxes": [], "warnings": warnings, "input_faults": []}
        if isinstance(result, UserError):
            response["error"] = str(result)
        else:
            response |= {"boxes": [asdict(box) for box in result.boxes], "input_faults": list(result.input_faults)}
        self.log.append([row])
        self.metrics.add_result(result, self.row_builder.drift_monitor)
        self._failure = None
        return response

    def _record_failure(self, error: Exception) -> str:
        is_log_error = isinstance(error, OSError) and error.filename == str(self.log.path)
        cause = f"The log could not be written: {error}" if is_log_error else f"Scoring failed: {error}"
        is_new = cause != self.recent_failure
        self._failure = time.monotonic(), cause
        if is_new:
            with suppress(OSError):  # stderr may be on the disk that is full
                print(cause, file=sys.stderr, flush=True)
        return cause
