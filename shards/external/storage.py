"""Reads byte ranges of files on any storage, and resumes a read whose connection drops."""

import itertools
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from shards.errors import UserError

CHUNK_BYTES = 64 * 1024
TIMEOUT_SECONDS = 30
MAX_CONNECTIONS = 32
FIRST_RETRY_DELAY_SECONDS = 0.05
MAX_RETRY_DELAY_SECONDS = 30
OPEN_ATTEMPTS = 8  # 6 s of delays, so that a wrong host name fails quickly
READ_ATTEMPTS = 12  # 81 s of delays, so that a run survives a server restart
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class TransientError(Exception):
    """A failure that a later request may not have. The message contains no URL, which may have a secret query."""


@dataclass
class Response:
    body: BinaryIO
    size: int | None  # of the whole file
    version: str  # changes with the content; empty if the server sends neither ETag nor Last-Modified
    is_range: bool = True  # False: the server ignored the range, and `body` starts at byte 0


class Storage(Protocol):
    def list_files(self, directory: str) -> list[str]:
        """Return the locations of the files below `directory`."""

    def open_range(self, location: str, start: int, stop: int | None) -> AbstractContextManager[Response]:
        """Request the bytes from `start` to `stop`, exclusive. Failures raise `TransientError` or `UserError`."""


def call_with_retries[Result](function: Callable[[], Result], location: str) -> Result:
    failure_counts = itertools.count(1)
    while True:
        try:
            return function()
        except TransientError as error:
            _wait_or_fail(location, error, next(failure_counts), OPEN_ATTEMPTS)


def iterate_chunks(
    storage: Storage, location: str, start: int = 0, stop: int | None = None, version: str | None = None
) -> Generator[bytes]:
    """Yield the bytes from `start` to `stop`. With `version`, every response must come from that version."""
    offset, failure_count = start, 0
    while offset != stop:
        try:
            with storage.open_range(location, offset, stop) as response:
                if version is not None and response.version != version:
                    raise make_changed_error(location)
                for chunk in _read_body(response, offset, stop):
                    offset, failure_count = offset + len(chunk), 0
                    yield chunk
                if response.size is None or offset >= response.size or offset == stop:
                    return
                raise TransientError("the response ended early")
        except TransientError as error:
            failure_count += 1
            _wait_or_fail(location, error, failure_count, READ_ATTEMPTS)


def make_changed_error(location: str) -> UserError:
    return UserError(
        f"{location}: the shard changed, or was damaged, while it was in use. "
        "Restore it to resume a run, or start a new run to index it again."
    )


def format_range(start: int, stop: int | None) -> str:
    """Return the value of a Range header."""
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def check_status(location: str, status: int, credentials_advice: str) -> None:
    """Raise the error that corresponds to an HTTP status, if there is one."""
    if status in TRANSIENT_STATUSES:
        raise TransientError(f"HTTP status {status}")
    if status in (401, 403):
        raise UserError(f"{location}: access denied (HTTP status {status}). {credentials_advice}")
    if status == 404:
        raise UserError(f"{location}: not found (HTTP status 404).")
    if status == 416:
        raise UserError(f"{location}: the shard is empty or was truncated (HTTP status 416).")
    if status not in (200, 206):
        raise UserError(f"{location}: unexpected HTTP status {status}.")


def make_transient_error(error: BaseException) -> TransientError:
    """Name the root cause only, since the messages of client libraries contain the URL."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return TransientError(getattr(error, "strerror", None) or type(error).__name__)


def _read_body(response: Response, start: int, stop: int | None) -> Generator[bytes]:
    offset = start if response.is_range else 0
    while (stop is None or offset < stop) and (chunk := response.body.read(CHUNK_BYTES)):
        if selected := chunk[max(start - offset, 0) : None if stop is None else stop - offset]:
            yield selected
        offset += len(chunk)


def _wait_or_fail(location: str, error: TransientError, failure_count: int, max_attempts: int) -> None:
    if failure_count >= max_attempts:
        raise UserError(f"{location}: {failure_count} consecutive requests failed. The last error: {error}.") from None
    time.sleep(min(FIRST_RETRY_DELAY_SECONDS * 2 ** (failure_count - 1), MAX_RETRY_DELAY_SECONDS))
