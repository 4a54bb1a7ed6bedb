import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.releases import ARCHS_BY_RELEASE, FIRST_RELEASE, STOPPED_RUNS
from tests.support import ROOT, TINY_SETTINGS, create_shared_directory, run_process


def unpack_release(tmp_path_factory, commit):
    def extract_sources(directory):
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(directory)

    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", commit], capture_output=True).returncode:
        pytest.skip(f"commit {commit} is not in this checkout")
    return create_shared_directory(tmp_path_factory, f"release-{commit}", extract_sources)


def get_release_environment(directory):
    """Variables under which Python imports a release. Its own cache keeps the current code from reusing its packs."""
    return os.environ | {"PYTHONPATH": str(directory), "DISTILL_CACHE": str(directory / "cache")}


def write_artifacts(tmp_path_factory, commit, dataset_directory):
    environment = get_release_environment(unpack_release(tmp_path_factory, commit))
    script = Path(__file__).with_name("write_artifacts.py")
    arguments = json.dumps([TINY_SETTINGS, ARCHS_BY_RELEASE[commit], STOPPED_RUNS])

    def run_script(directory):
        run_process(sys.executable, script, dataset_directory, arguments, cwd=directory, env=environment, timeout=900)

    return create_shared_directory(tmp_path_factory, f"artifacts-{commit}", run_script)


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    """The source tree of the first release."""
    return unpack_release(tmp_path_factory, FIRST_RELEASE)


@pytest.fixture(scope="session")
def release_environment(release_directory, isolated_environment):
    return get_release_environment(release_directory)


@pytest.fixture(scope="session")
def first_artifacts(tmp_path_factory, dataset_directory):
    return write_artifacts(tmp_path_factory, FIRST_RELEASE, dataset_directory)


@pytest.fixture(scope="session", params=ARCHS_BY_RELEASE)
def artifacts(request, tmp_path_factory, dataset_directory):
    """The directory in which a release ran write_artifacts.py. Copy a run before changing it."""
    return write_artifacts(tmp_path_factory, request.param, dataset_directory)
