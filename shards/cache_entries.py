"""The cache directory, whose entries are created once and shared by ranks, trials and array tasks.

Beside an entry `NAME` are `NAME.json`, which describes its source and whose mtime is the time of its last use,
`NAME.lock`, which serializes its creation and removal, and one `NAME.*.user` lock for each holder.
"""

import hashlib
import os
import stat
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shards.errors import UserError
from shards.files import read_json, remove_path, remove_stale_temporaries, write_json
from shards.locks import lock_file

MAX_UNUSED_SECONDS = 30 * 24 * 3600
PRIVATE_MODE = 0o700


@dataclass(frozen=True)
class EntrySource:
    """What an entry is derived from. It supersedes the entries that have its `name` and another `version`."""

    mtimes: dict[str, int | None] = field(default_factory=dict)  # deleting a file changes its directory's mtime
    name: str = ""
    version: str = ""

    @classmethod
    def from_paths(cls, paths: Iterable[Path], name: str = "", version: str = "") -> EntrySource:
        return cls({str(path.absolute()): _get_mtime(path) for path in paths}, name, version)

    def has_changed(self) -> bool:
        return any(_get_mtime(Path(path)) != mtime for path, mtime in self.mtimes.items())


def _get_mtime(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError, NotADirectoryError:
        return None


class _HeldPath(Path):
    """Unlike `Path`, this supports weak references."""


def get_cache_directory() -> Path:
    """Return the cache directory, creating it for this user alone if it does not exist."""
    configured_directory = os.environ.get("DISTILL_CACHE")
    try:
        directory = Path(configured_directory or _get_default_directory()).absolute()
        directory.mkdir(PRIVATE_MODE, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # RuntimeError: no home directory
        raise UserError(f"Cannot create the cache ({error}). Set DISTILL_CACHE to a writable directory.") from None
    if not configured_directory:
        _set_mode(directory, PRIVATE_MODE)
    return directory


def _get_default_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "distill-ad")


def _get_entries_directory() -> Path:
    """Return the directory of the entries, which is private unless the cache directory is writable for a group."""
    cache_directory = get_cache_directory()
    cache_mode = stat.S_IMODE(cache_directory.stat().st_mode)
    is_shared = cache_mode & stat.S_IWGRP and not cache_mode & stat.S_ISVTX
    directory = cache_directory / "distill-entries"
    with suppress(OSError):
        directory.mkdir(PRIVATE_MODE)
    _set_mode(directory, cache_mode & ~stat.S_IRWXO if is_shared else PRIVATE_MODE)
    if not os.access(directory, os.W_OK, effective_ids=True):
        raise UserError(f"{directory}: the cache is not writable. Set DISTILL_CACHE to a writable directory.")
    return directory


def _set_mode(directory: Path, mode: int) -> None:
    with suppress(OSError):  # another user's directory, or a file system without modes
        directory.chmod(mode)


def get_or_create_entry(
    kind: str, identity: object, create: Callable[[Path], object], source: Path | EntrySource | None = None
) -> Path:
    """Return the entry for `identity`. One process calls `create`, which must write atomically; the others wait.

    A later call removes the entry if `source` is gone or has changed, but not while the returned object exists.
    """
    if not isinstance(source, EntrySource):
        source = EntrySource.from_paths([source] if source else [])
    entry = _get_entries_directory() / f"{kind}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}"
    with lock_file(entry.with_suffix(".lock")):
        write_json(entry.with_suffix(".json"), asdict(source))
        _remove_obsolete_entries(entry, source)
        if not entry.exists():
            create(entry)
        _remove_stale_holds(entry)
        return _hold_entry(entry)


def _hold_entry(entry: Path) -> Path:
    """Return a copy of `entry` that holds a lock until it is garbage-collected."""
    held_path = _HeldPath(entry)
    stack = ExitStack()
    stack.enter_context(lock_file(entry.with_suffix(f".{uuid.uuid4().hex}.user")))
    weakref.finalize(held_path, stack.close)
    return held_path


def _remove_obsolete_entries(current_entry: Path, current_source: EntrySource) -> None:
    directory = current_entry.parent
    remove_stale_temporaries(directory)
    names = {path.name.partition(".")[0] for path in directory.iterdir()} - {"", current_entry.name}
    for name in sorted(names):  # "pack" comes before "pixels", whose source it is
        entry = directory / name
        # A PermissionError is another user's source or entry, which that user's next command examines.
        with suppress(OSError):
            if _is_obsolete(entry, current_source):
                _remove_entry(entry)


def _is_obsolete(entry: Path, current_source: EntrySource) -> bool:
    source_file = entry.with_suffix(".json")
    if not source_file.exists():  # written by version 0.1
        return _has_expired(entry)
    try:
        source = EntrySource(**read_json(source_file))
    except UserError, TypeError:
        return True
    is_superseded = source.name == current_source.name and source.version != current_source.version
    return is_superseded or _has_expired(source_file) or source.has_changed()


def _has_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > MAX_UNUSED_SECONDS


def _remove_entry(entry: Path) -> None:
    """Remove `entry`, unless a process is creating or holding it."""
    with lock_file(entry.with_suffix(".lock"), blocking=False) as is_locked:
        if not is_locked or _remove_stale_holds(entry) > 0:
            return
        removed_path = entry.with_suffix(".removed")  # so that an interrupted removal leaves no incomplete entry
        remove_path(removed_path)
        with suppress(FileNotFoundError):
            entry.rename(removed_path)
        remove_path(removed_path)
        remove_path(entry.with_suffix(".json"))


def _remove_stale_holds(entry: Path) -> int:
    """Remove the lock files of the killed holders of `entry`, and return the number of live holders."""
    live_count = 0
    for path in entry.parent.glob(f"{entry.name}.*.user"):
        with lock_file(path, blocking=False) as is_stale:
            if is_stale:
                path.unlink(missing_ok=True)
            else:
                live_count += 1
    return live_count
