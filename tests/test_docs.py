"""The manual lists every setting, and its examples run as printed."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from distill import Config
from distill.models.registry import MODELS
from shards.synthetic import write_demo_dataset
from sweeps.plan import Plan
from sweeps.study import read_study
from tests.manual import get_shortening_flags, read_code_blocks, run_plugin_example, shrink_small_presets
from tests.support import BIN_DIRECTORY, ROOT, run_cli, run_process

DOCS = ROOT / "docs"
TUTORIAL = DOCS / "your-images.md"  # the other pages use the run that it trains
# `bash` blocks are not run, because they need a cluster or a remote store.
PAGES_WITH_COMMANDS = [page for page in sorted(DOCS.glob("*.md")) if read_code_blocks(page, "sh") and page != TUTORIAL]


def test_every_config_key_is_documented():
    text = (DOCS / "configuration.md").read_text()
    assert [key for key in Config().to_settings() if f"`{key}`" not in text] == []


def test_every_model_option_is_documented():
    text = (DOCS / "methods.md").read_text() + (DOCS / "papers.md").read_text()
    built_in_models = [model for model in MODELS.values() if model.__module__.startswith("distill.")]
    options = {name for model in built_in_models for name in model.Options.model_fields}
    assert {name for name in options if f"{name}`" not in text} == set()


def test_links_between_pages_have_targets():
    broken_links = [
        (page.name, target)
        for page in [ROOT / "README.md", *DOCS.glob("*.md")]
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken_links == []


def test_documented_study_is_valid():
    Path("study.yaml").write_text(read_code_blocks(DOCS / "sweeps.md", "yaml")[0])
    plan = Plan("study", read_study(Path("study.yaml")), [])
    plan.check()
    assert (plan.study.method, plan.reference["model.mask_ratio"]) == ("optuna", 0.4)


@pytest.mark.slow
def test_documented_plugin_trains_and_exports(dataset_directory, monkeypatch):
    run = run_plugin_example(DOCS / "architecture.md", dataset_directory)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("DISTILL_PLUGINS", "my_models")
    run_process(BIN_DIRECTORY / "distill", "export", run.directory)
    assert run.is_finished and (run.directory / "model.onnx").is_file()


def run_documented_commands(page):
    """Run the `sh` blocks of `page`. Flags added at the end of a line shorten its training."""
    for block in read_code_blocks(page, "sh"):
        for line in block.replace("\\\n", " ").strip().splitlines():
            match shlex.split(line, comments=True):
                case ["distill", "train", *arguments]:
                    assert run_cli("train", *arguments, *get_shortening_flags(arguments)) == 0, line
                case ["distill", *arguments]:
                    assert run_cli(*arguments) == 0, line
                case _:
                    run_process("sh", "-c", f'PATH="$0:$PATH"; {line}', BIN_DIRECTORY)


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory, dataset_directory):
    """A directory with the files that the manual refers to, after the commands of `TUTORIAL`."""
    directory = tmp_path_factory.mktemp("tutorial")
    with contextlib.chdir(directory):
        shutil.copytree(dataset_directory / "train/good", "photos/good")
        shutil.copytree(dataset_directory / "test/stain", "photos/bad")
        shutil.copy(dataset_directory / "test/scratch/000.png", "part.png")
        write_demo_dataset(Path("new-camera"), train=10, test=0, side=96, seed=1)
        run_documented_commands(TUTORIAL)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS, ids=lambda page: page.name)
def test_documented_commands_run(page, tutorial_directory):
    shutil.copytree(tutorial_directory, ".", dirs_exist_ok=True)
    run_documented_commands(page)


@pytest.mark.slow
def test_documented_python_programs_agree(tutorial_directory, monkeypatch):
    shrink_small_presets(monkeypatch)
    shutil.copytree(tutorial_directory, ".", dirs_exist_ok=True)
    namespace = {}
    for program in read_code_blocks(DOCS / "deployment.md", "python"):
        exec(program, namespace)
    assert namespace["score"][0] == pytest.approx(namespace["prediction"].score, abs=1e-3)
    assert namespace["is_defect"][0] == (namespace["prediction"].verdict == "defect")
