"""Requests to checkpoint and stop: a signal, or a file for launchers that do not forward signals."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shards.errors import UserError

EXIT_RESUMABLE = 75  # EX_TEMPFAIL
STOP_FILE_VARIABLE = "DISTILL_STOP_FILE"


class StoppedError(UserError):
    """The command stopped on request after saving its state. The same command resumes it."""


class StopRequest:
    """True once a handled signal has arrived, or while the file named by `DISTILL_STOP_FILE` exists."""

    def __init__(self) -> None:
        self._is_signaled = False
        self._stop_file = os.environ.get(STOP_FILE_VARIABLE)

    def __bool__(self) -> bool:
        return self._is_signaled or bool(self._stop_file and Path(self._stop_file).exists())

    @contextmanager
    def handle_signals(self, *names: str) -> Iterator[None]:
        """Within the block, the signals in `names` only set the request. SIGINT after that interrupts at once."""
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other can set a handler
        numbers = [getattr(signal, name) for name in names if is_main_thread and hasattr(signal, name)]
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: object) -> None:
        if self._is_signaled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._is_signaled = True
