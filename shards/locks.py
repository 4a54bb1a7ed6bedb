"""Exclusive locks between processes. The operating system releases a lock when its holder dies."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from shards.errors import UserError

_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def lock_file(path: Path, *, blocking: bool = True) -> Iterator[bool]:
    """Lock `path` for the block, and yield whether the lock was acquired, which it always is if `blocking`.

    A lock file that this call creates is removed afterwards. An existing file is never changed.
    """
    while True:
        descriptor, is_created = _open_lock_file(path)
        try:
            if not _acquire_lock(descriptor, path, blocking):
                yield False
                return
            if not _is_same_file(descriptor, path):  # the previous holder removed it
                continue
            try:
                yield True
            finally:
                if is_created and _is_same_file(descriptor, path):
                    path.unlink()
            return
        finally:
            os.close(descriptor)


def _open_lock_file(path: Path) -> tuple[int, bool]:
    """Return a descriptor of `path`, and whether the file was created."""
    while True:
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            with suppress(OSError):  # not every file system has modes
                os.fchmod(descriptor, 0o666)  # whatever the umask: on NFS, a lock needs write access
            return descriptor, True
        try:
            return os.open(path, os.O_RDWR if os.access(path, os.W_OK, effective_ids=True) else os.O_RDONLY), False
        except FileNotFoundError:
            if path.is_symlink():
                raise


def _acquire_lock(descriptor: int, path: Path, blocking: bool) -> bool:
    try:
        return lock_descriptor(descriptor, blocking=blocking)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise UserError(
            f"{path.parent}: this file system does not support locks (flock: {error.strerror}). "
            "Mount it with flock enabled, or choose another one with --out and DISTILL_CACHE."
        ) from None


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
