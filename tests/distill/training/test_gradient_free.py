"""A model without `losses` is one file: it trains, resumes, predicts and exports through the same code."""

import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from distill import load, train
from distill.config import get_unused_keys
from distill.models.registry import MODELS
from distill.runs import read_json_lines
from tests.distill.training.support import stop_at_first_sync
from tests.support import (
    ROOT,
    assert_same_weights,
    get_launcher_command,
    make_flags,
    make_test_config,
    run_cli,
    run_process,
)

PLUGIN = "tests.distill.training.bank_model"


@pytest.fixture(autouse=True)
def register_plugin(monkeypatch):
    monkeypatch.setenv("DISTILL_PLUGINS", PLUGIN)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    MODELS.pop("bank", None)
    sys.modules.pop(PLUGIN, None)


def test_fits_every_tile_resumes_and_exports(dataset_directory, monkeypatch):
    config = make_test_config("bank", dataset_directory, {"image.tiles": (1, 2), "train.validate_at": [1]})
    stop_at_first_sync(config, "run")
    run = train(config, "run", quiet=True, finish=False)
    assert [(row["step"], row["progress"]) for row in read_json_lines(run.validation_file)] == [(0, 1.0)]

    monkeypatch.setattr(MODELS["bank"], "fit", lambda *arguments: pytest.fail("a resumed run fitted again"))
    train(config, "run", quiet=True)
    tensors = load_file(run.model_file)
    image_count = len(tensors["trained_on"])
    assert tensors["model.bank"].shape == (image_count * 2 * 4, 128)
    assert tensors["model.group_ids"].unique(return_counts=True)[1].tolist() == [2] * image_count
    assert run.metrics["test"]["pixel_auroc"] > 0.7

    assert run_cli("export", "run") == 0
    image = dataset_directory / "test/stain/000.png"
    assert load("run/model.onnx").predict(image).score == pytest.approx(load("run").predict(image).score, abs=1e-2)


def test_optimizer_keys_are_unused_only_without_gradient_steps():
    keys = {"optim.lr", "train.steps"}
    assert keys <= get_unused_keys(make_test_config("bank", "demo"))
    assert not keys & get_unused_keys(make_test_config("rd", "demo"))


@pytest.mark.extended
def test_two_ranks_fit_the_same_bank(dataset_directory):
    """At this size the training split is an odd number of batches."""
    flags = make_flags("bank", dataset_directory, {"image.size": (256, 256), "train.batch_size": 3})
    assert run_cli("train", *flags, "--out", "one") == 0
    run_process(*get_launcher_command(2), ROOT / "launch" / "train.py", *flags, "--out", "two")
    assert_same_weights(Path("one"), Path("two"))
