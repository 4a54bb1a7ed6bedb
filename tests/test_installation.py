"""The package as users install it, outside the checkout."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from distill import Run
from tests.support import ROOT, make_flags, read_csv, run_process


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def install_package(origin):
    """Install the package into the new environment `env`, and return its site-packages."""
    run_python("-m", "venv", "--without-pip", "env")
    if origin == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", ROOT)
        (requirement,) = Path().glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run_python("-m", "pip", "--python", "env", "install", "--no-deps", requirement)
    # The dependencies come from the current environment. Its .pth files, one of which adds the checkout, are not read.
    (site_packages,) = Path("env").absolute().glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return site_packages


@pytest.mark.extended
def test_installed_package_packs_trains_sweeps_and_predicts(dataset_directory, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    site_packages = install_package("wheel")
    monkeypatch.setenv("PATH", str(Path("env/bin").absolute()), prepend=os.pathsep)
    assert run_process("python", "-c", "import distill; print(distill.__file__)").startswith(str(site_packages))

    run_process("distill", "pack", dataset_directory, "pack")
    run_process("distill", "train", *make_flags("rd", "pack"), "--out", "run")
    study = (site_packages / "sweeps/studies/mst_modules.yaml").read_text()
    Path("study.yaml").write_text(f"{study}trials: 2\nfinalists: 0\n")
    run_process("distill-sweep", "study.yaml", *make_flags("mst", "pack"), "--out", "sweep")
    run_process("distill", "predict", "sweep/winner", dataset_directory / "test", "--out", "predictions")
    assert Run(Path("run")).is_finished
    assert len(read_csv("predictions/predictions.csv")) == 12


@pytest.mark.slow
def test_installation_from_git_has_the_commands_studies_and_templates(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    site_packages = install_package("git")
    assert "train" in run_process("env/bin/distill", "--help")
    assert "STUDY" in run_process("env/bin/distill-sweep", "--help")
    assert (site_packages / "sweeps/studies/lambdas.yaml").is_file()
    assert (site_packages / "distill/reports/templates/run.html").is_file()
