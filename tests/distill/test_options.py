"""The output and the error handling that all commands share."""

import io
import logging
import sys
from pathlib import Path

import click
import pytest

from distill.cli.options import run_command


def run_function(function):
    """Run `function` as a command, and return its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        run_command(click.command()(function), [])
    return exit_info.value.code or 0


@pytest.mark.parametrize(
    ("encoding", "expected"), [("ascii", r"0.9 +- 0.1 Gr\xf6\udcff"), ("utf-8", r"0.9 ± 0.1 Grö\udcff")]
)
def test_any_text_is_printable_in_any_encoding(encoding, expected, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    assert run_function(lambda: print("0.9 ± 0.1 Grö\udcff", end="", flush=True)) == 0
    assert stream.buffer.getvalue().decode(encoding) == expected


def test_missing_home_directory_names_the_variable_to_set(capsys):
    assert run_function(lambda: Path("~no-such-user/photos").expanduser()) == 1
    assert "Set HOME" in capsys.readouterr().err


def test_io_error_names_its_path(capsys):
    assert run_function(lambda: Path("absent.csv").read_text()) == 1
    assert capsys.readouterr().err == "Error: absent.csv: No such file or directory.\n"


def test_matplotlib_notices_are_hidden(caplog):
    assert run_function(lambda: logging.getLogger("matplotlib.font_manager").warning("building the font cache")) == 0
    assert caplog.records == []
