"""Text decoding, atomic writes and output directories."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shards.errors import UserError
from shards.files import (
    atomic_write,
    is_output_directory,
    lock_directory,
    open_output_directory,
    read_text,
    write_csv,
    write_text,
)


def list_names(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


def kill_inside(context_managers, statement):
    """Run `statement` inside `with context_managers` in a process that is then killed."""
    code = f"from shards.files import *\nwith {context_managers}: {statement}; os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_read_text_follows_the_byte_order_mark(encoding):
    Path("parts.csv").write_bytes("\ufeff良品,Größe".encode(encoding))
    assert read_text(Path("parts.csv")) == "良品,Größe"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("label\n良品".encode("shift_jis"), "line 2 is not valid UTF-8"),
        ("Größe".encode("cp1252"), "line 1 is not valid UTF-8"),
        ("label".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    ],
)
def test_read_text_refuses_other_encodings(content, cause):
    Path("parts.csv").write_bytes(content)
    with pytest.raises(UserError, match=f"parts.csv: .*{cause}.*Save it as UTF-8"):
        read_text(Path("parts.csv"))


def test_atomic_write_removes_the_temporaries_of_killed_writes_only():
    Path(".shards.partial").write_text("the user's")
    kill_inside("atomic_write(Path('shards')) as a, atomic_write(Path('shards')) as b", "a.mkdir(); b.touch()")
    assert len(list_names()) > 2
    write_text(Path("shards"), "complete")
    assert list_names() == [".shards.partial", "shards"]


def test_concurrent_atomic_writes_do_not_disturb_each_other():
    path = Path("file")
    with atomic_write(path) as temporary:
        temporary.write_text("slow")
        write_text(path, "fast")
        assert path.read_text() == "fast"
    assert (path.read_text(), list_names()) == ("slow", ["file"])


@pytest.mark.parametrize("name", ["x" * 255, "😀" * 63], ids=["ascii", "four_byte"])
def test_atomic_write_accepts_the_longest_file_name(name):
    write_text(Path(name), "content")
    assert list_names() == [name]


def test_failed_atomic_write_keeps_the_file_and_names_it():
    path = Path("file")
    path.write_text("old")
    with pytest.raises(OSError) as error, atomic_write(path) as temporary:
        temporary.write_text("new")
        Path("/dev/full").write_text("new")
    assert (error.value.errno, error.value.filename) == (errno.ENOSPC, "file")
    assert (path.read_text(), list_names()) == ("old", ["file"])


def test_error_inside_a_temporary_directory_names_the_final_path():
    with pytest.raises(FileNotFoundError) as error, atomic_write(Path("shards")) as temporary:
        (temporary / "train.tar").touch()
    assert error.value.filename == "shards/train.tar"


def test_csv_cells_are_never_formulas():
    write_csv(Path("table.csv"), ["path", "label", "score"], [["=a.png", "@cmd", -1.5]])
    assert Path("table.csv").read_text() == "path,label,score\n./=a.png,'@cmd,-1.5\n"


def test_output_directory_is_refused_while_in_use_and_after_completion():
    directory = Path("output")
    with open_output_directory(directory, "predict"):
        write_text(directory / "predictions.csv", "first")
        with pytest.raises(UserError, match="another process"), open_output_directory(directory, "predict"):
            pass
    with pytest.raises(UserError, match="already holds other files"), open_output_directory(directory, "predict"):
        pass
    assert (directory / "predictions.csv").read_text() == "first"


def test_rerun_replaces_the_output_of_a_killed_command():
    kill_inside(
        "open_output_directory(Path('output'), 'predict') as d, atomic_write(d / 'boxes.csv') as boxes",
        "boxes.touch(); (d / 'overlays').mkdir()",
    )
    Path("output/notes.txt").touch()
    with pytest.raises(UserError, match="already holds other files"), open_output_directory(Path("output"), "eval"):
        pass
    with open_output_directory(Path("output"), "predict"):
        pass
    assert list_names("output") == [".distill-output", ".lock", "notes.txt"]


def test_command_that_fails_before_writing_leaves_no_directory():
    with pytest.raises(KeyError), open_output_directory(None, "eval", Path()) as directory:
        assert directory == Path("eval-001")
        raise KeyError
    assert list_names() == []


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"run.json": '{\n "format": 1,\n "data_hash": "ab"}'}, True),
        ({"sweep.json": '{\n "format": 1,\n "identity": {}}'}, True),
        ({"index.json": '{"format": 1, "layout": "mvtec"}'}, True),
        ({"predictions.csv": "path,score,verdict\n", "boxes.csv": ""}, True),
        ({"leaks.csv": "path,split,twin,twin_split\n", "contact-sheet.png": ""}, True),
        ({"predictions.csv": "path,score,verdict\n", "photo.png": ""}, False),
        ({"run.json": '{"format": 1, "line": 4}', "index.json": "[]", "predictions.csv": "a,b\n"}, False),
    ],
)
def test_output_directory_is_recognized_by_content(files, expected):
    for name, text in files.items():
        Path(name).write_text(text)
    assert is_output_directory(Path()) is expected


def test_lock_directory_changes_no_file_of_the_user():
    names = [".lock", ".notes.20240105.partial", "run.json"]
    for name in names:
        Path(name).write_text("[]")
    with lock_directory(Path()):
        pass
    assert {name: Path(name).read_text() for name in list_names()} == dict.fromkeys(names, "[]")
