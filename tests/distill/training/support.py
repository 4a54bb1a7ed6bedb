"""Helpers of the training tests."""

from pathlib import Path

import pytest
import torch

from distill import Run, train
from distill.models import get_model_class
from distill.runs import read_json_lines
from distill.signals import STOP_FILE_VARIABLE, StoppedError
from distill.training.checkpoint import list_checkpoints, load_checkpoint
from tests.support import make_flags, make_test_config

# timm's smallest networks of each kind, for tests that do not depend on what a teacher has learned.
_RESNET = {"model.teacher": "test_resnet.r160_in1k", "model.teacher_weights": "random"}
_VIT = {"model.teacher": "test_vit.r160_in1k", "model.teacher_weights": "random"}
_ENCODER = {"model.encoder": "test_vit.r160_in1k", "model.encoder_weights": "random"}
MINIATURE_SETTINGS = {
    "rd": _RESNET,
    "bsdrd": _RESNET,
    "mmr": _RESNET | _ENCODER,
    "mst": _RESNET | _ENCODER,
    "fast": _VIT | {"model.width": 32},
    "memory": _VIT | {"model.bank_size": 256},
}


def make_miniature_config(arch, data, settings=None):
    return make_test_config(arch, data, MINIATURE_SETTINGS[arch] | (settings or {}))


def make_miniature_flags(arch, data, settings=None):
    return make_flags(arch, data, MINIATURE_SETTINGS[arch] | (settings or {}))


def assert_same_checkpoint(first, second):
    """Compare the weights and the optimizer state in the newest checkpoints of two runs."""
    first, second = (load_checkpoint(list_checkpoints(Path(run, "checkpoints"))[-1]) for run in (first, second))
    assert first.step == second.step
    torch.testing.assert_close(first.tensors, second.tensors, rtol=0, atol=0)


def read_losses(directory):
    return [row["loss"] for row in read_json_lines(Run(Path(directory)).log_file)]


def get_random_weight_settings(arch):
    return {f"model.{name}_weights": "random" for name in get_model_class(arch).list_backbone_options()}


def stop_at_first_sync(config, directory):
    """Train with a stop request already pending. On a CPU, that saves step 1."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoppedError):
        patch.setenv(STOP_FILE_VARIABLE, __file__)
        train(config, directory, quiet=True)
