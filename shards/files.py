"""Atomic writes, text and JSON files, and the directories that commands write to."""

import codecs
import csv
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from shards.errors import UserError
from shards.locks import lock_file

type RowWriter = Callable[[Sequence[Any]], object]

PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".lock"
OUTPUT_MARKER = ".distill-output"

_TEMPORARY_NAME = re.compile(r"(\..+\.[0-9a-f]{8}\.partial)(\.lock)?", re.DOTALL)
_PATH_COLUMNS = ("path", "twin")
_BYTE_ORDER_MARKS = {  # UTF-32 comes first, because one of its marks starts with one of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The file that identifies a run, a sweep or a pack, and its second key. The first key is "format".
_STATE_FILES = {"run.json": "data_hash", "sweep.json": "identity", "index.json": "layout"}
# What `predict`, `eval` and `inspect` write.
_TABLE_HEADERS = {
    "predictions.csv": rb"path,(label,)?score,verdict\b",
    "leaks.csv": rb"path,split,twin,twin_split\b",
}
_OUTPUT_NAMES = {*_TABLE_HEADERS, "boxes.csv", "overlays", "masks", "report.html", "metrics.json", "contact-sheet.png"}


# Reading


@contextmanager
def name_io_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none, as those of `read` and `write` do not."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def read_text(path: Path) -> str:
    """Read `path` as UTF-8, or in the encoding that its byte-order mark states."""
    with name_io_errors(path):
        content = path.read_bytes()
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    advice = 'Save it as UTF-8 (in Excel: "CSV UTF-8").'
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UserError(f"{path}: line {line_number} is not valid {error.encoding.upper()} text. {advice}") from None
    if "\0" in text:
        raise UserError(f"{path}: is a binary file, or UTF-16 without a byte-order mark. {advice}")
    return text


def read_json(path: Path) -> Any:
    try:
        with name_io_errors(path):
            return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: damaged JSON ({error}).") from None


def check_format(path: Path, version: object, supported: int) -> None:
    """Raise `UserError` unless `version`, the format version of `path`, is from 1 to `supported`."""
    if type(version) is not int or version < 1:
        raise UserError(f"{path}: has no valid format version. It is damaged, or distill-ad did not write it.")
    if version > supported:
        raise UserError(
            f"{path}: format version {version}, but this distill-ad reads versions up to {supported}. Upgrade it."
        )


# Writing


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that is renamed to `path` if the block succeeds.

    The temporaries of killed writes to `path` are removed. An `OSError` names `path`, not the temporary.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Temporaries are numbered, so that those of killed writes are found without listing the directory.
    for index in itertools.count():
        temporary = _get_temporary_path(path, index)
        with _rename_in_io_errors(temporary, path), _claim_temporary(temporary) as is_claimed:
            if not is_claimed:
                continue
            _remove_later_temporaries(path, index)
            yield temporary
            _sync_files(temporary)
            temporary.replace(path)
            return


def _get_temporary_path(path: Path, index: int) -> Path:
    checksum = zlib.crc32(os.fsencode(f"{path.name}/{index}"))
    prefix = path.name[:40]  # at most 160 of the 255 bytes that a name may have
    return path.with_name(f".{prefix}.{checksum:08x}{PARTIAL_SUFFIX}")


def _get_lock_path(temporary: Path) -> Path:
    return temporary.with_name(temporary.name + LOCK_FILE)


@contextmanager
def _claim_temporary(temporary: Path) -> Iterator[bool]:
    """Yield whether `temporary` is free. Unless a live writer has it, it is removed before and after the block."""
    lock_path = _get_lock_path(temporary)
    with lock_file(lock_path, blocking=False) as is_locked:
        if not is_locked:
            yield False
            return
        try:
            with suppress(PermissionError):  # a killed write of another user
                remove_path(temporary)
            yield not os.path.lexists(temporary)
        finally:
            with suppress(OSError):
                remove_path(temporary)
                lock_path.unlink()


def _remove_stale_temporary(temporary: Path) -> None:
    with _claim_temporary(temporary):
        pass


def _remove_later_temporaries(path: Path, own_index: int) -> None:
    for index in itertools.count(own_index + 1):
        temporary = _get_temporary_path(path, index)
        if not _get_lock_path(temporary).exists():
            return
        _remove_stale_temporary(temporary)


def remove_stale_temporaries(directory: Path) -> None:
    """Remove what killed calls of `atomic_write` left in `directory`, which a command must have written."""
    matches = (_TEMPORARY_NAME.fullmatch(path.name) for path in directory.glob(".*"))
    for name in {match[1] for match in matches if match}:
        _remove_stale_temporary(directory / name)


@contextmanager
def _rename_in_io_errors(temporary: Path, path: Path) -> Iterator[None]:
    try:
        with name_io_errors(path):
            yield
    except OSError as error:
        filename = str(error.filename).removesuffix(LOCK_FILE)
        if not filename.startswith(str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, f"{path}{filename.removeprefix(str(temporary))}") from error


def _sync_files(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())


@contextmanager
def open_scratch_directory(temporary: Path) -> Iterator[Path]:
    """Yield a directory for the temporary files of a library, beside the `temporary` of an `atomic_write`.

    Its name is that of a temporary too, so the next command removes it if this one is killed.
    """
    directory = temporary.with_name(f".scratch{temporary.name}")
    remove_path(directory)
    directory.mkdir()
    try:
        yield directory
    finally:
        remove_path(directory)


def remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def create_csv_writer(file: TextIO, columns: Sequence[str]) -> RowWriter:
    """Write the header, and return a function that writes a row. No cell can act as a spreadsheet formula."""
    writer = csv.writer(file, lineterminator="\n")

    def write_row(row: Sequence[Any]) -> None:
        writer.writerow(_escape_formula(column, cell) for column, cell in zip(columns, row, strict=True))

    writer.writerow(_escape_formula("", column) for column in columns)
    return write_row


@contextmanager
def open_csv_writer(path: Path, columns: Sequence[str]) -> Iterator[RowWriter]:
    with (
        atomic_write(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        yield create_csv_writer(file, columns)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with open_csv_writer(path, columns) as write_row:
        for row in rows:
            write_row(row)


def _escape_formula(column: str, cell: Any) -> Any:
    if not (isinstance(cell, str) and re.match(r"\s*[=+\-@].", cell, re.DOTALL)):
        return cell
    prefix = "./" if column in _PATH_COLUMNS else "'"  # "./" leaves a path usable
    return prefix + cell


# Output directories


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it for the block. Raise `UserError` if another process holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK, effective_ids=True):
        raise UserError(f"{directory}: is read-only. Make it writable, or choose another directory with --out.")
    with lock_file(directory / LOCK_FILE, blocking=False) as is_locked:
        if not is_locked:
            raise UserError(f"{directory}: another process is writing to it.")
        if is_output_directory(directory):
            remove_stale_temporaries(directory)
            remove_stale_temporaries(directory / "checkpoints")
        yield


def create_numbered_directory(parent: Path, stem: str) -> Path:
    """Create and return the first `parent/stem-NNN` that does not exist."""
    if parent.is_dir() and not os.access(parent, os.W_OK, effective_ids=True):
        raise UserError(f"{parent}: is read-only. Choose an output directory with --out.")
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        directory = parent / f"{stem}-{number:03d}"
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def _list_content(directory: Path) -> Iterator[str]:
    """Yield the names in `directory`, except those of its lock and of temporaries."""
    for path in directory.iterdir():
        if path.name != LOCK_FILE and not _TEMPORARY_NAME.fullmatch(path.name):
            yield path.name


def require_empty_directory(directory: Path) -> None:
    """Raise `UserError` if `directory` contains files other than its lock and temporaries."""
    if directory.exists() and (not directory.is_dir() or any(_list_content(directory))):
        raise UserError(f"{directory}: already holds other files. Choose a new or empty directory.")


def check_output_directory(requested: Path | None, stem: str) -> None:
    """Raise `UserError` unless `requested` is None, absent, empty, or left unfinished by the command `stem`."""
    if requested is not None and not _is_unfinished_output(requested, stem):
        require_empty_directory(requested)


def _is_unfinished_output(directory: Path, stem: str) -> bool:
    marker = directory / OUTPUT_MARKER
    return marker.is_file() and read_json(marker) == {"command": stem, "finished": False}


@contextmanager
def open_output_directory(requested: Path | None, stem: str, parent: Path = Path("runs")) -> Iterator[Path]:
    """Create, lock and mark the output directory of the command `stem`: `requested`, or else `parent/stem-NNN`.

    The output of a killed or failed attempt is replaced. Finished output, and any other file, is refused.
    To refuse `requested` before slow work, call `check_output_directory`.
    """
    check_output_directory(requested, stem)
    is_new = requested is None or not requested.exists()
    directory = requested or create_numbered_directory(parent, stem)
    marker = directory / OUTPUT_MARKER
    try:
        with lock_directory(directory):
            check_output_directory(directory, stem)  # again, because another process may have written before the lock
            for name in _OUTPUT_NAMES:
                remove_path(directory / name)
            write_json(marker, {"command": stem, "finished": False})
            try:
                yield directory
            except BaseException:
                if list(_list_content(directory)) == [OUTPUT_MARKER]:
                    marker.unlink()
                raise
            write_json(marker, {"command": stem, "finished": True})
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()  # succeeds only if the command wrote nothing


def is_output_directory(path: Path) -> bool:
    """Return whether a command wrote the directory `path`: a run, a sweep, a pack, or results."""
    if (path / OUTPUT_MARKER).is_file():
        return True
    for name, key in _STATE_FILES.items():
        if _file_starts_with(path / name, rb'\{\s*"format": \d+,\s*"%b":' % key.encode()):
            return True
    # Version 0.1 wrote no marker. A table that was copied into a directory of photos does not count.
    has_table = any(_file_starts_with(path / name, header) for name, header in _TABLE_HEADERS.items())
    return has_table and all(name in _OUTPUT_NAMES or name.startswith(".") for name in _list_content(path))


def _file_starts_with(path: Path, pattern: bytes) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK, effective_ids=True):
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(256)) is not None
