"""CSV files, as people and spreadsheets save them."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from shards.errors import UserError
from shards.files import read_text

MAX_BYTES = 256 * 2**20
DELIMITERS = ",;\t|"


@dataclass
class Table:
    path: Path
    header: list[str]  # lowercase
    rows: list[list[str]] = field(default_factory=list)  # as long as `header`
    line_numbers: list[int] = field(default_factory=list)

    def get_column(self, name: str) -> list[str]:
        index = self.header.index(name)
        return [row[index] for row in self.rows]

    def locate_row(self, index: int) -> str:
        return f"{self.path}, line {self.line_numbers[index]}"


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Read the rows below the first one whose lowercase cells satisfy `is_header`, or return None if there is none."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: a manifest may have at most {MAX_BYTES // 2**20} MiB.")
    text = read_text(path)
    for delimiter in DELIMITERS:
        if table := _parse_table(path, text, delimiter, is_header):
            return table
    return None


def _parse_table(path: Path, text: str, delimiter: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(filter(is_header, ([cell.strip().lower() for cell in row] for row in reader)), None)
        if header is None:
            return None
        table = Table(path, header)
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise UserError(f"{path}, line {reader.line_num}: has more cells than the header has columns.")
            if any(cells) and [cell.lower() for cell in cells] != header:
                table.rows.append(cells + [""] * (len(header) - len(cells)))
                table.line_numbers.append(reader.line_num)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not a CSV file ({error}).") from None
    return table
