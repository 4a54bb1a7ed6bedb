"""A run directory: its files, its state and its logs."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shards.errors import UserError
from shards.files import check_format, name_io_errors, read_json, write_json, write_text

FORMAT = 1  # of run.json and metrics.json; an added key does not change it


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a log. A last line without a newline, which a crash can leave, is ignored."""
    if not path.exists():
        return []
    with name_io_errors(path):
        lines = path.read_bytes().split(b"\n")[:-1]
    return [_parse_log_line(line, path, number) for number, line in enumerate(lines, 1)]


def _parse_log_line(line: bytes, path: Path, line_number: int) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    raise UserError(f"{path}, line {line_number}: is damaged (expected a JSON object with a step). Delete that line.")


def append_json_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    with name_io_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(_format_json_lines(rows))


def _format_json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _read_versioned_json(path: Path, required_keys: Iterable[str] = ()) -> dict[str, Any]:
    content = read_json(path)
    check_format(path, content.get("format") if isinstance(content, dict) else None, FORMAT)
    for key in required_keys:
        if key not in content:
            raise UserError(f"{path}: has no key '{key}'. It is damaged, or distill-ad did not write it.")
    return content


@dataclass(frozen=True)
class Run:
    directory: Path

    @property
    def config_file(self) -> Path:
        return self.directory / "config.yaml"

    @property
    def model_file(self) -> Path:
        return self.directory / "model.safetensors"

    @property
    def log_file(self) -> Path:
        return self.directory / "log.jsonl"

    @property
    def validation_file(self) -> Path:
        return self.directory / "validation.jsonl"

    @property
    def checkpoint_directory(self) -> Path:
        return self.directory / "checkpoints"

    @property
    def initial_model_file(self) -> Path:
        """The copy of the model of `--init`, which is removed with the checkpoints."""
        return self.checkpoint_directory / "init.safetensors"

    @property
    def ignore_mask_file(self) -> Path:
        return self.directory / "ignore.png"

    @property
    def state_file(self) -> Path:
        return self.directory / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.directory / "metrics.json"

    @property
    def exists(self) -> bool:
        """False if run.json is missing or another program's. If it is not valid JSON, `state` reports the damage."""
        if not self.state_file.is_file():
            return False
        try:
            content = read_json(self.state_file)
        except UserError:
            return True
        return isinstance(content, dict) and "format" in content and "data_hash" in content

    @property
    def is_finished(self) -> bool:
        return self.metrics_file.is_file()  # the last file that training writes

    @property
    def metrics(self) -> dict[str, Any]:
        return _read_versioned_json(self.metrics_file, ["val", "test"])

    @property
    def state(self) -> dict[str, Any]:
        return _read_versioned_json(self.state_file, ["data_hash"])

    def update_state(self, **changes: Any) -> None:
        state = self.state if self.state_file.exists() else {"format": FORMAT, "data_hash": None}
        write_json(self.state_file, state | changes)

    def truncate_logs(self, step: int) -> None:
        """Remove the rows after `step`."""
        for path in (self.log_file, self.validation_file):
            if path.exists():
                rows = [row for row in read_json_lines(path) if row["step"] <= step]
                write_text(path, _format_json_lines(rows))

    def require_model(self) -> Path:
        """Return `model_file`, or raise a `UserError` that says why it is missing."""
        if not self.directory.exists():
            raise UserError(f"{self.directory}: no such run or file.")
        if not self.model_file.is_file():
            cause = "has not finished; repeat its training command" if self.exists else "is not a run directory"
            raise UserError(f"{self.directory}: has no model.safetensors. It {cause}.")
        return self.model_file
