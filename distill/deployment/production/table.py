"""An append-only CSV or JSON Lines file, in which a killed process leaves at most one incomplete row."""

import csv
import io
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shards.errors import UserError
from shards.files import create_csv_writer, name_io_errors

type Row = Mapping[str, Any]

ENCODING_ERRORS = "surrogateescape"  # a file name keeps its bytes
EDIT_ADVICE = "Another program has changed it. Move it elsewhere, or choose another directory with --out."


class Table:
    """The suffix of `path` selects the format. Each append opens the file, so renaming it starts a new one."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path, columns
        self._is_csv = path.suffix == ".csv"
        self._header = self._encode_csv([]) if self._is_csv else b""
        self._is_synced = True

    def append(self, rows: Sequence[Row]) -> None:
        """Write `rows` to the operating system. If that fails, the file keeps its previous content."""
        content = self._encode(rows)
        with name_io_errors(self.path), self.path.open("ab", buffering=0) as file:
            original_size = file.tell()
            remaining = content if original_size else self._header + content
            try:
                while remaining:
                    remaining = remaining[file.write(remaining) :]
            except OSError:
                file.truncate(original_size)
                raise
        self._is_synced = False

    def sync(self) -> None:
        """Write the appended rows to the storage device, so that they survive a power failure."""
        if not self._is_synced:
            self._is_synced = True
            with suppress(FileNotFoundError), name_io_errors(self.path), self.path.open("rb") as file:
                os.fsync(file.fileno())

    def read(self) -> Iterator[Row]:
        """Yield the complete rows. The values of a CSV file are strings."""
        for _, row in self.read_with_offsets():
            yield row

    def read_with_offsets(self) -> Iterator[tuple[int, Row]]:
        """Yield each complete row after the offset of its first byte."""
        for row_number, (offset, record) in enumerate(self._read_records(), 1):
            if offset >= len(self._header):
                yield offset, self._decode(record, row_number)

    def repair(self) -> None:
        """Remove an incomplete last row. Raise `UserError` if the file has other columns."""
        complete_size = 0
        for offset, record in self._read_records():
            if offset == 0 and self._is_csv and record != self._header:
                raise UserError(f"{self.path}: its header is not {','.join(self.columns)}. {EDIT_ADVICE}")
            complete_size = offset + len(record)
        self.truncate(complete_size)

    def truncate(self, size: int) -> None:
        """Move the bytes after offset `size` to another file, in case they are a user's edit."""
        if not self.path.exists() or self.path.stat().st_size <= size:
            return
        backup_path = self.path.with_name(f"{self.path.name}.incomplete")
        with self.path.open("r+b") as file, backup_path.open("ab") as backup:
            file.seek(size)
            backup.writelines(file)
            backup.write(b"\n")
            backup.flush()
            file.truncate(size)
        print(f"{self.path}: moved the incomplete record at its end to {backup_path.name}.", file=sys.stderr)

    def _read_records(self) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the bytes of each complete record. A quoted CSV cell may contain newlines."""
        offset, lines, quote_count = 0, [], 0
        with suppress(FileNotFoundError), name_io_errors(self.path), self.path.open("rb") as file:
            for line in file:
                lines.append(line)
                quote_count += line.count(b'"') if self._is_csv else 0
                if line.endswith(b"\n") and quote_count % 2 == 0:
                    record = b"".join(lines)
                    yield offset, record
                    offset, lines = offset + len(record), []

    def _decode(self, record: bytes, row_number: int) -> Row:
        text = record.decode(errors=ENCODING_ERRORS)
        try:
            if self._is_csv:
                return dict(zip(self.columns, next(csv.reader([text])), strict=True))
            row = json.loads(text)
            return {column: row[column] for column in self.columns}
        except ValueError, KeyError, TypeError, csv.Error:
            raise UserError(f"{self.path}: row {row_number} is damaged. {EDIT_ADVICE}") from None

    def _encode(self, rows: Sequence[Row]) -> bytes:
        if self._is_csv:
            return self._encode_csv(rows).removeprefix(self._header)
        return "".join(json.dumps({column: row[column] for column in self.columns}) + "\n" for row in rows).encode()

    def _encode_csv(self, rows: Sequence[Row]) -> bytes:
        write_row = create_csv_writer(text := io.StringIO(), self.columns)
        for row in rows:
            write_row([row[column] for column in self.columns])
        return text.getvalue().encode(errors=ENCODING_ERRORS)
