import math
import socket

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from distill import make_config
from distill.config import build_model
from distill.data import open_data
from distill.models import bsdrd
from distill.models.mst import MaskedEncoder, MstOptions
from distill.models.wavelet import WaveletSplit
from tests.support import ARCHS, BIN_DIRECTORY, make_test_config, run_process

VARIANTS = [
    *((arch, {}) for arch in ARCHS),
    *(("bsdrd", {f"model.{part}": False}) for part in ("structural", "detail", "asff", "dfcs", "mbf", "freqcc")),
    ("bsdrd", {"model.wavelet": "db4", "model.gate_loss": "paper", "model.asff_grid": "coarsest"}),
    ("mst", {"model.mprb": False}),
    ("mst", {"model.sca": False, "model.encoder": "vit_small_patch14_reg4_dinov2"}),
    ("mmr", {"model.encoder": "deit_tiny_distilled_patch16_224"}),
    *(("rd", {"model.teacher": name}) for name in ("resnet26d", "convnext_atto")),
    ("bsdrd", {"model.teacher": "mobilenetv3_small_050"}),
    ("mst", {"model.teacher": "rexnet_100"}),  # widths of 38, 61 and 128
]


@pytest.mark.parametrize(("arch", "settings"), VARIANTS, ids=str)
def test_every_student_parameter_learns_and_the_teacher_never_changes(arch, settings):
    torch.manual_seed(0)
    model = build_model(make_test_config(arch, "demo", {"image.size": (64, 96), **settings}), pretrained=False).train()
    before = {key: tensor.clone() for key, tensor in model.teacher.state_dict().items()}
    images = torch.rand(2, 3, 64, 96)
    model.losses(images, model.teacher(images), torch.rand(2, model.noise_width))["loss"].backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None and bool(parameter.grad.any())) != name.startswith("teacher."), name
    torch.optim.AdamW(model.parameters()).step()
    assert all(torch.equal(tensor, before[key]) for key, tensor in model.teacher.state_dict().items())
    stride = model.map_stride
    assert model.eval().maps(images, model.teacher(images)).shape == (2, model.students, 64 // stride, 96 // stride)


@pytest.mark.parametrize("arch", ["mst", "mmr"])
def test_masked_pixels_cannot_reach_the_student(arch):
    model = build_model(make_test_config(arch, "demo"), pretrained=False).train()
    images, noise = torch.rand(2, 3, 64, 64, requires_grad=True), torch.rand(2, 16)
    sum((level * torch.randn_like(level)).sum() for level in model.reconstruct(images, noise)).backward()
    reached = F.max_pool2d(images.grad.abs().amax(1), 16).flatten(1) > 0
    assert torch.equal(reached, noise.argsort().argsort() < int(16 * 0.6))


def test_mae_weights_give_the_outputs_of_transformers():
    from transformers import ViTMAEModel

    source = ViTMAEModel.from_pretrained("facebook/vit-mae-base", mask_ratio=0.4).eval()
    encoder = MaskedEncoder(MstOptions(), (224, 224), pretrained=True).eval()
    images, noise = torch.rand(1, 3, 224, 224), torch.rand(1, 196)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    with torch.no_grad():
        expected = source((images - mean) / std, noise=noise).last_hidden_state[0, 1:]
        actual = encoder(images, noise)[0].flatten(1).T - encoder.positions
    torch.testing.assert_close(actual[noise[0].argsort()[: len(expected)]], expected, atol=1e-4, rtol=1e-4)


@given(st.sampled_from(pywt.wavelist(kind="discrete")), st.integers(1, 8), st.integers(1, 8))
def test_wavelet_matches_pywavelets(name, rows, columns):
    features = torch.randn(2, 3, 2 * rows, 2 * columns, generator=torch.Generator().manual_seed(0))
    approximation, details = pywt.dwt2(features.double().numpy(), name, mode="periodization")
    np.testing.assert_allclose(torch.stack(WaveletSplit(name, 3)(features)), [approximation, *details], atol=1e-4)


def test_freqcc_equals_equation_6():
    fused, low, high = torch.randn(3, 4, 8, 6, 10, generator=torch.Generator().manual_seed(0))
    fused = fused + low
    first, second = torch.fft.fft2(fused), torch.fft.fft2(low) + torch.fft.fft2(high)
    energy = (first.abs() ** 2).sum((1, 2, 3)) * (second.abs() ** 2).sum((1, 2, 3))
    expected = (first * second.conj()).real.sum((1, 2, 3)) / energy.sqrt()
    torch.testing.assert_close(bsdrd.compute_frequency_correlation(fused, low + high), expected)


def test_default_gate_loss_penalizes_an_unused_branch():
    constant, mixed = torch.ones(2, 1, 4, 4), (torch.arange(32.0) % 2).view(2, 1, 4, 4)
    assert bsdrd.paper_gate_loss(constant) == pytest.approx(0, abs=1e-4)
    assert bsdrd.paper_gate_loss(constant / 2) == pytest.approx(8 * math.log(2), abs=1e-4)
    assert bsdrd.balanced_gate_loss(constant) == pytest.approx(math.log(2), abs=1e-4)
    assert bsdrd.balanced_gate_loss(mixed) == pytest.approx(0, abs=1e-4)
    presets = [
        make_config({"arch": "bsdrd", "data.source": "demo", "preset": name}) for name in (None, "small", "paper")
    ]
    assert [config.model["gate_loss"] for config in presets] == ["balanced", "balanced", "paper"]


@pytest.mark.parametrize("size", [(64, 64), (128, 96)])
def test_lambda3_weighs_both_gate_losses_alike(size):
    """Eq. 8 has one of the two entropy terms, so half of the balanced loss for a gate of 0.5."""
    images, gate_losses = torch.rand(2, 3, *size), {}
    model = build_model(make_test_config("bsdrd", "demo", {"model.structural": False}), pretrained=False)
    for parameter in model.fusion.gate[-1].parameters():
        parameter.data.zero_()
    for name in ("paper", "balanced"):
        model.options = bsdrd.BsdrdOptions(structural=False, gate_loss=name)
        gate_losses[name] = model.losses(images, model.teacher(images), torch.empty(2, 0))["gate"].item()
    expected = size[0] * size[1] / 32**2 * math.log(2)
    assert gate_losses == pytest.approx({"paper": expected / 2, "balanced": expected}, rel=1e-4)


def test_asff_fuses_on_the_finest_grid_except_in_format_1():
    for settings, expected_shape in [({}, (64, 16, 16)), ({"format": 1}, (256, 4, 4))]:
        config = make_test_config("bsdrd", "demo", settings | {"model.detail": False})
        model = build_model(config, pretrained=False).eval()
        levels = model.structural[0].align(model.teacher(torch.rand(1, 3, 64, 64)))
        assert {level.shape[1:] for level in levels} == {expected_shape}
        assert config.model["gate_reduction"] == ("mean" if settings else "sum")


@pytest.mark.parametrize("arch", ["mst", "mmr", "bsdrd", "rd"])
def test_paper_preset_trains_on_all_images_except_in_format_1(arch, dataset_directory):
    config = make_config({"arch": arch, "preset": "paper", "data.source": str(dataset_directory)})
    assert len(open_data(config).get_split("train")) == len(list(dataset_directory.glob("train/good/*")))
    old_config = config.with_format_1_defaults()
    assert (old_config.data.val_fraction, old_config.image.tiles, old_config.augment.bicubic) == (None, None, False)


@pytest.mark.slow
def test_a_failed_download_names_its_cause(monkeypatch):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", "empty")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        assert "Connection refused" in run_process(BIN_DIRECTORY / "distill", "fetch", status=1)
