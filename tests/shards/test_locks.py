"""Locks between processes and between users."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from shards.errors import UserError
from shards.files import create_numbered_directory, lock_directory, write_text
from shards.locks import lock_file

OTHER_USER_ID = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@contextmanager
def act_as_other_user():
    """Use relative paths in the block: this user may not search the parents of the working directory."""
    os.seteuid(OTHER_USER_ID)
    try:
        yield
    finally:
        os.seteuid(0)


def test_blocking_lock_admits_one_holder_at_a_time():
    counter = Path("counter")
    counter.write_text("0")

    def increment_counter(_):
        with lock_file(Path("counter.lock")):
            value = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(20)))
    assert (counter.read_text(), list(Path().iterdir())) == ("20", [counter])


@needs_root
@pytest.mark.parametrize("has_read_only_lock_file", [False, True])
def test_users_exclude_each_other_in_a_shared_directory(has_read_only_lock_file):
    Path().chmod(0o777)
    if has_read_only_lock_file:
        Path(".lock").touch(0o644)
    previous_umask = os.umask(0o077)
    try:
        with (
            lock_directory(Path()),
            act_as_other_user(),
            pytest.raises(UserError, match="another process"),
            lock_directory(Path()),
        ):
            pass
    finally:
        os.umask(previous_umask)
    with act_as_other_user(), lock_directory(Path()):
        write_text(Path("result"), "written")
    assert Path("result").stat().st_uid == OTHER_USER_ID


@needs_root
def test_read_only_directory_is_reported_by_its_path():
    Path().chmod(0o755)
    Path("run").mkdir(0o755)
    with act_as_other_user():
        with pytest.raises(UserError, match="run: is read-only"), lock_directory(Path("run")):
            pass
        with pytest.raises(UserError, match="run: is read-only.*--out"):
            create_numbered_directory(Path("run"), "eval")
        with pytest.raises(PermissionError) as error:
            write_text(Path("run/model.onnx"), "")
    assert error.value.filename == "run/model.onnx"


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_flock_is_refused(error_number, monkeypatch):
    def fail_to_lock(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    with pytest.raises(UserError, match="run: this file system does not support locks"), lock_directory(Path("run")):
        pass
