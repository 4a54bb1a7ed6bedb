import resource
from pathlib import Path

import pytest

from distill import UserError
from distill.deployment.production.table import Table

COLUMNS = ("path", "warnings")
ROWS = [{"path": 'a,"b"\n\r.png', "warnings": "é"}, {"path": "\udcff.png", "warnings": "x\ny"}]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_table_that_is_cut_at_any_byte_continues_with_whole_rows(name):
    table, row_ends = Table(Path(name), COLUMNS), []
    for row in ROWS:
        table.append([row])
        row_ends.append(table.path.stat().st_size)
    content = table.path.read_bytes()
    for size in range(len(content) + 1):
        table.path.write_bytes(content[:size])
        table.repair()
        complete_count = sum(end <= size for end in row_ends)
        assert list(table.read()) == ROWS[:complete_count]
        table.append(ROWS[complete_count:])
        assert table.path.read_bytes() == content


def test_failed_append_leaves_no_partial_row():
    table = Table(Path("log.csv"), COLUMNS)
    table.append(ROWS[:1])
    content, limits = table.path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) + 3, limits[1]))
    try:
        with pytest.raises(OSError, match="log.csv"):
            table.append(ROWS[1:])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert table.path.read_bytes() == content


@pytest.mark.parametrize("content", [b"path;warnings\r\na.png;\r\n", b"path,warnings\na.png\nb.png,\n"])
def test_edited_table_is_refused_and_unchanged(content):
    table = Table(Path("log.csv"), COLUMNS)
    table.path.write_bytes(content)
    with pytest.raises(UserError, match="log.csv: .*Another program"):
        table.repair()
        list(table.read())
    assert table.path.read_bytes() == content
