"""How `make install` finds its interpreter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

VERSION = (ROOT / ".python-version").read_text().strip()


def write_executable(path, command):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def create_venv(*path_directories):
    """Run the script with a PATH whose python3 has another version, and whose first pythonX.Y fails."""
    write_executable("shims/python3", "echo Python 3.99.0")
    write_executable(f"shims/python{VERSION}", "exit 127")
    for name in ("bash", "cat", "dirname"):
        Path("shims", name).symlink_to(shutil.which(name))
    path = os.pathsep.join(str(Path(directory).absolute()) for directory in ("shims", *path_directories))
    command = [ROOT / "scripts/create-venv", ".venv"]
    return subprocess.run(command, env={"PATH": path}, capture_output=True, text=True)


@pytest.mark.slow
def test_environment_of_another_version_is_rebuilt():
    write_executable(f"bin/python{VERSION}", f'exec "{sys.executable}" "$@"')
    write_executable(".venv/bin/python", "echo Python 3.99.0")
    Path(".venv/pyvenv.cfg").touch()
    assert create_venv("bin").returncode == 0
    assert subprocess.check_output([".venv/bin/python", "--version"], text=True).startswith(f"Python {VERSION}.")


def test_environment_of_the_right_version_is_kept():
    for name in ("python", "pip"):
        write_executable(f".venv/bin/{name}", f"echo Python {VERSION}.1")
    result = create_venv()
    assert (result.returncode, result.stdout) == (0, "")


def test_missing_interpreter_is_reported_with_ways_to_install_it():
    result = create_venv()
    assert result.returncode == 1 and f"uv python install {VERSION}" in result.stderr
    assert not Path(".venv").exists()
