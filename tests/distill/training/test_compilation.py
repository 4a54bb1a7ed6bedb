"""What a CUDA graph and `torch.compile` need of the step, checked without a GPU."""

import stat
from pathlib import Path

import pytest
import torch

from distill import train
from distill.config import build_model
from distill.training.step import LossModule
from shards.geometry import Geometry
from tests.distill.training.support import read_losses
from tests.support import ARCHS, get_launcher_command, make_test_config, run_process

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def test_every_step_traces_as_one_graph_without_a_host_read_on_two_ranks(dataset_directory, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    output = run_process(
        *get_launcher_command(2), Path(__file__).with_name("trace_steps.py"), dataset_directory, timeout=900
    )
    assert [arch for arch in ARCHS for rank in (0, 1) if f"{arch} traces on rank {rank}" not in output] == []


def test_other_loss_weights_reuse_the_traced_graph():
    graphs, losses = [], []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    for lambda1 in (1.0, 3.0):
        torch.manual_seed(0)
        config = make_test_config("bsdrd", "demo", {"model.lambda1": lambda1, "model.structural": False})
        module = LossModule(build_model(config, pretrained=False).train(), Geometry(config.image.size), config.augment)
        inputs = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8), torch.rand(2, module.noise_width), None
        losses.append(torch.compile(module, fullgraph=True, dynamic=False, backend=record_graph)(*inputs))
    assert len(graphs) == 1
    torch.testing.assert_close(losses[1]["loss"] - losses[0]["loss"], 2 * losses[0]["detail"])


@pytest.mark.extended
def test_a_compiled_run_follows_the_plain_run_and_fills_the_shared_cache(dataset_directory, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", "cache")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    config = make_test_config("fast", dataset_directory, {"train.steps": 12, "train.validate_at": [0.5]})
    plain = train(config, quiet=True)
    compiled = train(config.with_overrides({"train.compile": True}), quiet=True)
    assert read_losses(compiled.directory) == pytest.approx(read_losses(plain.directory), abs=1e-3)
    assert compiled.metrics["test"]["pixel_auroc"] == pytest.approx(plain.metrics["test"]["pixel_auroc"], abs=1e-3)
    (kernel_cache,) = Path("cache").glob("compiled-*")
    assert list(kernel_cache.rglob("*.so")) and stat.S_IMODE(kernel_cache.stat().st_mode) == 0o700
