"""The files that a log already has rows for, so that a restart neither omits nor repeats one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from distill.deployment.production.frames import Frame, format_time
from distill.deployment.production.table import Row

# Removed files stay in the history up to this count, in case their file system is only disconnected.
MAX_REMOVED_FILE_COUNT = 100_000


class Entry(NamedTuple):
    sha256: str
    file_time: str
    last_frame_index: int | None  # of a video whose remaining frames have no rows


class History:
    """Maps each absolute path to the version of the file that was logged last."""

    def __init__(self, rows: Iterable[Row], base_directory: Path) -> None:
        self._base_directory = base_directory  # of relative paths
        self._entries: dict[str, Entry] = {}
        self._capacity = MAX_REMOVED_FILE_COUNT
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        path, last_frame_index = row["path"], None
        if row["frame"] not in ("", None):
            path = path.removesuffix(f"#frame={row['frame']}")
            last_frame_index = None if str(row["is_last_frame"]) == "True" else int(row["frame"])
        self._entries[self._get_key(path)] = Entry(row["sha256"], row["file_time"], last_frame_index)
        if len(self._entries) > self._capacity:
            self._entries = {key: entry for key, entry in self._entries.items() if os.path.lexists(key)}
            self._capacity = len(self._entries) + MAX_REMOVED_FILE_COUNT

    def is_unmodified(self, path: str) -> bool:
        """Return whether the file is logged completely and has its logged modification time. Does not read it."""
        entry = self._entries.get(self._get_key(path))
        if entry is None or not entry.sha256 or entry.last_frame_index is not None:
            return False
        try:
            return format_time(Path(path).stat().st_mtime) == entry.file_time
        except OSError, ValueError:
            return False

    def has_frame(self, frame: Frame) -> bool:
        """Return whether `frame` is logged, with the same file content."""
        entry = self._entries.get(self._get_key(frame.path))
        if entry is None or entry.sha256 != frame.sha256:
            return False
        return entry.last_frame_index is None or (frame.index is not None and frame.index <= entry.last_frame_index)

    def _get_key(self, path: str) -> str:
        return os.path.normpath(self._base_directory / path)
