import argparse
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from distill.inference.serialization import SavedModel
from distill.models.backbones import ResNetTeacher, TeacherOptions
from shards.errors import UserError
from tests.support import get_error_message, make_flags, run_cli


def load_teacher(name, file, size=(64, 64)):
    return ResNetTeacher(TeacherOptions(teacher=name, teacher_weights=file), pretrained=True, size=size).eval()


def save_trainer_checkpoint(path, network, **flags):
    """Write what timm's train.py writes with --model-ema, from a compiled DDP model."""
    state = {f"_orig_mod.module.{key}": tensor for key, tensor in network.state_dict().items()}
    latest_state = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    arguments = argparse.Namespace(**{"mean": None, "std": None} | flags)
    torch.save({"epoch": 3, "args": arguments, "state_dict": latest_state, "state_dict_ema": state}, path)


@pytest.mark.parametrize("name", ["convnext_atto", "test_efficientnet", "mobilenetv3_small_050"])
def test_teacher_has_the_features_of_a_fine_tuned_checkpoint(name):
    network = timm.create_model(name, num_classes=7).eval()
    save_trainer_checkpoint("last.pth.tar", network, mean=[0.25], std=[0.5, 0.25, 0.125])
    images = torch.rand(1, 3, 64, 64)
    normalized = (images - 0.25) / torch.tensor([0.5, 0.25, 0.125]).view(3, 1, 1)
    expected = {level.shape[-1]: level for level in network.forward_intermediates(normalized, intermediates_only=True)}
    teacher = load_teacher(name, "last.pth.tar")
    torch.testing.assert_close(teacher(images), [expected[16], expected[8], expected[4]], atol=0, rtol=1e-4)
    assert sum(map(torch.numel, teacher.parameters())) < sum(map(torch.numel, network.parameters())) / 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "legacy_xception"], ids=["NHWC", "unpadded"])
def test_teacher_has_three_channels_first_levels(name):
    teacher = load_teacher(name, "random", (96, 128))
    shapes = [level.shape[1:] for level in teacher(torch.rand(1, 3, 96, 128))]
    assert shapes == [(width, 96 // stride, 128 // stride) for width, stride in zip(teacher.widths, (4, 8, 16))]


def test_run_with_another_teacher_predicts_without_the_checkpoint(dataset_directory):
    save_trainer_checkpoint("last.pth.tar", network := timm.create_model("mobilenetv3_small_050", num_classes=7))
    settings = {"model.teacher": "mobilenetv3_small_050", "model.teacher_weights": "last.pth.tar", "train.steps": 1}
    assert run_cli("train", *make_flags("rd", dataset_directory, settings), "--out", "run") == 0
    Path("last.pth.tar").unlink()
    teacher = SavedModel.load(Path("run/model.safetensors")).scorer.model.teacher
    assert torch.equal(teacher.network.model.conv_stem.weight, network.conv_stem.weight)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "levit_128s"])
def test_teacher_without_a_pyramid_is_refused(name, dataset_directory, capsys):
    flags = make_flags("rd", dataset_directory, {"model.teacher": name, "model.teacher_weights": "random"})
    assert "4, 8 and 16" in get_error_message(capsys, "train", *flags)


def test_weights_come_from_a_local_file_or_are_an_error():
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, "own.safetensors")
    torch.save(state, "own.pth")
    torch.save({f"module.{key}": tensor for key, tensor in state.items()}, "ddp.pth")
    for file in ("own.safetensors", "own.pth", "ddp.pth"):
        assert torch.equal(load_teacher("test_resnet", file).network.conv1[0].weight, state["conv1.0.weight"])

    class CodeOnLoad:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"state_dict": state, "args": argparse.Namespace(hook=CodeOnLoad())}, "code.pth")
    save_file({"bn1.weight": state["bn1.weight"]}, "partial.safetensors")
    for file in ("absent.pth", "partial.safetensors", "code.pth"):
        with pytest.raises(UserError, match=file):
            load_teacher("test_resnet", file)
    assert not Path("ran").exists()
