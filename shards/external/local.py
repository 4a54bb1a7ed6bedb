"""Shards in the file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shards.errors import UserError
from shards.external.storage import Response
from shards.images import is_ignored_name


class LocalStorage:
    def list_files(self, directory: str) -> list[str]:
        locations = []
        with _translate_errors(directory):
            for path in Path(directory).iterdir():
                if is_ignored_name(path.name):
                    continue
                if not path.is_dir():
                    locations.append(str(path))
                elif not Path(directory).resolve().is_relative_to(path.resolve()):  # not a link cycle
                    locations += self.list_files(str(path))
        return locations

    @contextmanager
    def open_range(self, location: str, start: int, stop: int | None) -> Iterator[Response]:
        with _translate_errors(location), Path(location).open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(start)
            yield Response(file, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


@contextmanager
def _translate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{location}: {error.strerror}.") from None
