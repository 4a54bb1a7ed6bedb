"""The Python programs and the plug-in in the manual of version 0.1 still run."""

import shutil

import pytest

from tests.manual import read_code_blocks, run_plugin_example, shrink_small_presets


@pytest.mark.slow
def test_python_programs_run(release_directory, first_artifacts, dataset_directory, monkeypatch):
    shrink_small_presets(monkeypatch)
    shutil.copytree(first_artifacts / "rd", "runs/first")
    shutil.copytree(first_artifacts / "photos", "photos")
    shutil.copy(dataset_directory / "test/scratch/000.png", "part.png")
    namespace = {}
    for program in read_code_blocks(release_directory / "docs/deployment.md", "python"):
        exec(program, namespace)
    assert namespace["run"].is_finished
    assert namespace["score"][0] == pytest.approx(namespace["found"].score, abs=1e-3)
    assert namespace["is_defect"][0] == (namespace["found"].verdict == "defect")


@pytest.mark.slow
def test_plugin_trains(release_directory, dataset_directory):
    run = run_plugin_example(release_directory / "docs/architecture.md", dataset_directory)
    assert run.is_finished and "arch: pointwise" in run.config_file.read_text()
