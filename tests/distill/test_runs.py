"""What counts as a run directory, and damaged files in one."""

import json
from pathlib import Path

import pytest

from distill.runs import Run, read_json_lines
from shards.errors import UserError
from tests.support import get_error_message, make_flags


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", ['{"line": 4}', '{"format": 1, "line": 4}', "[1, 2]", "not JSON"])
def test_directory_with_an_unrelated_run_json_is_refused_and_unchanged(content, capsys, dataset_directory):
    directory = Path("audit")
    (directory / "checkpoints").mkdir(parents=True)
    files = {"run.json": content, "metrics.json": "{}", "checkpoints/.history": "a", ".notes.20240105.partial": "b"}
    for name, text in files.items():
        (directory / name).write_text(text)
    assert "audit" in get_error_message(capsys, "train", *make_flags("rd", dataset_directory), "--out", directory)
    with pytest.raises(UserError, match="run.json"):
        Run(directory).update_state(error=None)
    assert read_files(directory) == files


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "val"', "damaged JSON"),
        ("", "damaged JSON"),
        ("[" * 100_000, "damaged JSON"),
        ("[1]", "no valid format version"),
        ('{"format": true}', "no valid format version"),
        ('{"format": 1}', "has no key"),
        ('{"format": 99}', "format version 99"),
    ],
    ids=["truncated", "empty", "nested", "list", "boolean", "incomplete", "newer"],
)
def test_damaged_state_and_metrics_are_reported_with_their_path(content, message):
    run = Run(Path())
    for path, attribute in ((run.state_file, "state"), (run.metrics_file, "metrics")):
        path.write_text(content)
        with pytest.raises(UserError, match=f"{path}: .*{message}"):
            getattr(run, attribute)


@pytest.mark.parametrize("line", [b'{"step": 2, "lo', b"\0\0\xff", b"[2]", b'{"loss": 1}'])
def test_damaged_log_line_is_reported_unless_a_crash_truncated_it(line):
    path = Path("log.jsonl")
    path.write_bytes(b'{"step": 1}\n' + line)
    assert read_json_lines(path) == [{"step": 1}]
    path.write_bytes(path.read_bytes() + b'\n{"step": 3}\n')
    with pytest.raises(UserError, match="log.jsonl, line 2: is damaged"):
        read_json_lines(path)


def test_truncate_logs_keeps_the_rows_up_to_the_step():
    run = Run(Path())
    run.log_file.write_text("".join(json.dumps({"step": step}) + "\n" for step in (1, 2, 3)))
    run.truncate_logs(2)
    assert read_json_lines(run.log_file) == [{"step": 1}, {"step": 2}]
