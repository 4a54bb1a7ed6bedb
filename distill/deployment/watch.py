"""`distill predict --watch`: scores each file that appears in a directory, once it is completely written."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from distill.deployment.production.file_scorer import FileScorer, PredictOptions
from distill.deployment.production.frames import Frame, Result
from distill.deployment.production.history import History
from distill.deployment.production.listing import describe_skipped_files, list_inputs
from distill.deployment.production.log import check_log_directory, open_log_directory
from distill.deployment.production.reloader import FileSignature, ModelReloader, describe_model, get_file_signature
from distill.deployment.production.video import is_video
from distill.signals import StopRequest
from shards.errors import UserError

COMMAND = "predict --watch"
POLL_INTERVAL_SECONDS = 0.2
SETTLE_SECONDS = 1.0  # for which an image must be unchanged before it is read
SCAN_INTERVAL_SECONDS = 5  # while a backlog of images is scored
END_MARKERS = {b"\x89PNG": b"IEND\xaeB`\x82", b"\xff\xd8": b"\xff\xd9"}  # of PNG and JPEG, by signature


def lacks_end_marker(content: bytes) -> bool:
    """A file may decode without its last bytes, or with the zeros of preallocated space."""
    return any(
        content.startswith(start) and not content.rstrip(b"\0").endswith(end) for start, end in END_MARKERS.items()
    )


@dataclass
class FileState:
    signature: FileSignature
    changed_at: float  # when `signature` was first seen
    pending_since: float | None  # None once this version of the file is logged
    is_incomplete: bool = False
    is_delay_reported: bool = False


class DirectoryWatcher:
    """Polls, because network file systems send no change notifications."""

    def __init__(self, directories: Sequence[Path], history: History, write_timeout: float) -> None:
        self.directories, self.history, self.write_timeout = directories, history, write_timeout
        self._states: dict[str, FileState] = {}
        self._skipped: dict[str, str] = {}
        self._missing_directories: list[Path] = []
        self._scanned_at = 0.0

    def list_ready_files(self) -> list[str]:
        """Return the files without a row that have been unchanged for long enough, oldest first."""
        self._scanned_at = time.monotonic()
        listing = list_inputs(self._list_existing_directories())
        new_skipped = {path: reason for path, reason in listing.skipped.items() if path not in self._skipped}
        self._skipped = listing.skipped
        for line in describe_skipped_files(new_skipped):
            print(line, file=sys.stderr, flush=True)
        for path, state in self._states.items():
            if state.pending_since is not None and path not in listing.files:
                print(f"{path}: was removed or renamed before it was scored.", file=sys.stderr, flush=True)
        self._states = {path: self._update_state(path) for path in listing.files}
        ready_files = [path for path, state in self._states.items() if self._is_ready(path, state)]
        return sorted(ready_files, key=lambda path: self._states[path].changed_at)

    def accept_result(self, frame: Frame, result: Result) -> bool:
        """Return whether to log the `result` of an image file. If not, the file is read again later."""
        state, signature = self._states[frame.path], get_file_signature(Path(frame.path))
        if signature is None:  # removed, so there is no later read
            return True
        if signature != state.signature:  # it may have been read during a write
            return False
        is_unterminated = isinstance(frame.content, bytes) and lacks_end_marker(frame.content)
        state.is_incomplete = is_unterminated or isinstance(result, UserError)
        return not state.is_incomplete or self._scanned_at - state.changed_at >= self.write_timeout

    def mark_logged(self, path: str) -> None:
        self._states[path].pending_since = None

    def _list_existing_directories(self) -> list[Path]:
        missing_directories = [directory for directory in self.directories if not directory.is_dir()]
        for directory in set(missing_directories) - set(self._missing_directories):
            print(f"{directory}: no longer exists. Waiting for it.", file=sys.stderr, flush=True)
        self._missing_directories = missing_directories
        return [directory for directory in self.directories if directory not in missing_directories]

    def _update_state(self, path: str) -> FileState:
        now, signature, state = self._scanned_at, get_file_signature(Path(path)), self._states.get(path)
        if state is None:
            return FileState(signature, now, None if self.history.is_unmodified(path) else now)
        if signature == state.signature:
            return state
        if state.pending_since is None:
            return FileState(signature, now, now)
        is_delayed = now - state.pending_since > self.write_timeout
        if is_delayed and not state.is_delay_reported:
            print(f"{path}: is still changing, and is scored when that stops.", file=sys.stderr, flush=True)
        return FileState(signature, now, state.pending_since, is_delay_reported=is_delayed)

    def _is_ready(self, path: str, state: FileState) -> bool:
        if state.pending_since is None:
            return False
        # An incomplete video may decode without an error.
        delay = max(self.write_timeout, SETTLE_SECONDS) if state.is_incomplete or is_video(path) else SETTLE_SECONDS
        return self._scanned_at - state.changed_at >= delay


def watch_directories(
    model: Path, inputs: Sequence[Path], output_directory: Path | None, options: PredictOptions, write_timeout: float
) -> None:
    """Run until SIGINT or SIGTERM. A restart continues the log."""
    directory = output_directory or Path("runs", f"watch-{inputs[0].resolve().name}")
    for path in inputs:
        if not path.is_dir():
            raise UserError(f"{path}: is not a directory, which --watch requires.")
        if path.resolve().is_relative_to(directory.resolve()):
            raise UserError(f"{path}: is inside the output directory {directory}. Choose another one with --out.")
    check_log_directory(directory, COMMAND)
    reloader = ModelReloader(model, options.category)
    print(*describe_model(reloader.detector, options.category), sep="\n")
    stop_request = StopRequest()
    with (
        open_log_directory(directory, COMMAND, options.log_format) as base_directory,
        stop_request.handle_signals("SIGINT", "SIGTERM"),
    ):
        if base_directory != Path.cwd():
            inputs = [path.absolute() for path in inputs]
        scorer = FileScorer(reloader.detector, model, inputs, directory, options, base_directory)
        watcher = DirectoryWatcher(inputs, scorer.history, write_timeout)
        print(scorer.row_builder.drift_monitor.describe())
        print(f"Watching {', '.join(map(str, inputs))}. Log: {scorer.log.path}. Ctrl-C stops.", flush=True)
        while not stop_request:
            if reloader.poll():
                scorer.set_detector(reloader.detector)
            started_at = time.monotonic()
            files = watcher.list_ready_files()
            scan_seconds = time.monotonic() - started_at
            if files:
                _score_files(files, scorer, watcher, stop_request, scan_seconds)
            scorer.sync()
            scorer.report.refresh()
            if not files:
                time.sleep(max(POLL_INTERVAL_SECONDS, scan_seconds))
        scorer.finish()


def _score_files(
    files: list[str], scorer: FileScorer, watcher: DirectoryWatcher, stop_request: StopRequest, scan_seconds: float
) -> None:
    """Score `files` until the next scan is due, so that a backlog does not delay a model switch."""
    deadline = time.monotonic() + max(SCAN_INTERVAL_SECONDS, 20 * scan_seconds)
    started_files, deferred_files = [], set()

    def iterate_files() -> Iterator[str]:
        for file in files:
            if time.monotonic() > deadline:
                return
            started_files.append(file)
            yield file

    for frame, result in scorer.score_files(iterate_files()):
        if is_video(frame.path) or watcher.accept_result(frame, result):
            scorer.write_result(frame, result)
            scorer.report.refresh()
        else:
            deferred_files.add(frame.path)
        if stop_request:
            return
    for file in set(started_files) - deferred_files:
        watcher.mark_logged(file)
