import re
from pathlib import Path

import pytest

from distill.device import get_device
from distill.training.diagnostics import CHECKS, check_read_rate, check_step_rate, check_weights
from shards.errors import UserError
from tests.distill.training.support import make_miniature_config
from tests.support import BIN_DIRECTORY, make_flags, make_test_config, run_process


@pytest.mark.slow
def test_doctor_runs_every_check_and_fails_if_one_does(dataset_directory, monkeypatch):
    monkeypatch.setenv("HF_HOME", "empty")
    output = run_process(BIN_DIRECTORY / "distill", "doctor", *make_flags("rd", dataset_directory), status=1)
    statuses = dict(re.findall(r"^([a-z ]+?) +(ok|FAILED) ", output, re.MULTILINE))
    assert statuses == dict.fromkeys(CHECKS, "ok") | {"weights": "FAILED"}, output
    assert "distill fetch" in output and re.search(r"rd takes [\d.]+ steps/s of 4 images.*would (not )?help", output)
    assert not Path("runs").exists()


def test_cached_weights_and_readable_images_pass(dataset_directory):
    config = make_test_config("mst", dataset_directory)
    assert "resnet18.tv_in1k, vit_tiny_patch16_224" in check_weights(config)
    assert re.match(r"[1-9]\d* images/s", check_read_rate(config))


def test_model_without_gradient_steps_gets_a_scoring_rate(monkeypatch):
    monkeypatch.setattr("distill.training.diagnostics.MEASURE_SECONDS", 0.01)
    assert re.search(r"it scores [1-9][\d.]* images", check_step_rate(make_miniature_config("memory", "demo")))


def test_allocated_gpus_that_torch_cannot_use_are_an_error(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    with pytest.raises(UserError, match="allocated 2 GPUs"):
        get_device()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert get_device().type == "cpu"
