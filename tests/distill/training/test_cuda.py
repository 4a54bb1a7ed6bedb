"""Tests that need a GPU. They use random weights, so they need no network."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from distill import train
from distill.inference.serialization import SavedModel
from distill.models.rd import ReverseDistillation
from distill.models.registry import MODELS
from distill.training.trainer import GPU_STEPS_PER_SYNC
from tests.distill.training.support import get_random_weight_settings, read_losses, stop_at_first_sync
from tests.support import ARCHS, ROOT, make_flags, make_test_config, needs_cuda, start_process

pytestmark = needs_cuda


def make_gpu_config(arch, **train_settings):
    settings = {"steps": 50, "batch_size": 8, "precision": "auto"} | train_settings
    overrides = {f"train.{key}": value for key, value in settings.items()}
    return make_test_config(arch, "demo", get_random_weight_settings(arch) | overrides | {"optim.lr": 2e-4})


def train_and_find_graph(config, directory=None, finish=False):
    """Return the run, and whether its steps were replays of a CUDA graph."""
    graphs = []
    run = train(config, directory, quiet=True, finish=finish, callbacks=[lambda trainer: graphs.append(trainer.graph)])
    return run, all(graphs)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_model_trained_on_the_gpu_scores_the_same_on_the_cpu(arch):
    run, has_graph = train_and_find_graph(make_gpu_config(arch, validate_at=[0.5]), finish=True)
    losses = read_losses(run.directory)
    assert has_graph and np.mean(losses[-5:]) < np.mean(losses[:5])
    canvases = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype=np.uint8)
    gpu_scorer, cpu_scorer = (SavedModel.load(run.model_file, torch.device(name)).scorer for name in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu_scorer.score(canvases)[0], cpu_scorer.score(canvases)[0], rtol=1e-3, atol=1e-2)


def test_a_bank_that_is_fitted_on_the_gpu_scores_the_same_on_the_cpu():
    run = train(make_test_config("memory", "demo", get_random_weight_settings("memory")), quiet=True)
    canvases = np.random.default_rng(0).integers(0, 256, (2, 84, 84, 3), dtype=np.uint8)
    gpu_scorer, cpu_scorer = (SavedModel.load(run.model_file, torch.device(name)).scorer for name in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu_scorer.score(canvases)[0], cpu_scorer.score(canvases)[0], rtol=1e-2)


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        *((arch, {"precision": precision}) for arch in ARCHS for precision in ("fp32", "bf16")),
        ("bsdrd", {"precision": "fp16"}),
        ("rd", {"accumulate": 2}),
        ("fast", {"compile": True}),
    ],
    ids=str,
)
def test_the_graph_follows_the_plain_step_for_50_steps(arch, settings):
    plain, plain_has_graph = train_and_find_graph(make_gpu_config(arch, **settings | {"cuda_graph": False}))
    replayed, has_graph = train_and_find_graph(make_gpu_config(arch, **settings))
    assert has_graph and not plain_has_graph
    assert read_losses(replayed.directory) == pytest.approx(read_losses(plain.directory), rel=0.02)


def test_the_graph_reads_batches_that_are_not_cached_on_the_device(monkeypatch):
    cached, _ = train_and_find_graph(make_gpu_config("rd"))
    monkeypatch.setattr("distill.data.GPU_CACHE_FRACTION", 0)
    streamed, has_graph = train_and_find_graph(make_gpu_config("rd"))
    assert has_graph and read_losses(streamed.directory) == pytest.approx(read_losses(cached.directory), rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resumed_graph_continues_the_run(precision):
    config = make_gpu_config("bsdrd", precision=precision)
    train_and_find_graph(config, "uninterrupted")
    stop_at_first_sync(config, "resumed")
    assert len(read_losses("resumed")) == GPU_STEPS_PER_SYNC
    assert train_and_find_graph(config, "resumed")[1]
    assert read_losses("resumed") == pytest.approx(read_losses("uninterrupted"), rel=0.02)


class HostReadModel(ReverseDistillation):
    name = "host_read"

    def losses(self, images, targets, noise):
        return super().losses(images, targets, noise) | {"peak": images.new_full((), images.max().item())}


class HostStateModel(ReverseDistillation):
    name = "host_state"
    call_count = 0

    def losses(self, images, targets, noise):
        self.call_count += 1
        return super().losses(images, targets, noise) | {"calls": images.new_full((), self.call_count)}


class DeviceSyncModel(ReverseDistillation):
    name = "device_sync"

    def losses(self, images, targets, noise):
        torch.cuda.synchronize()
        return super().losses(images, targets, noise)


@pytest.mark.parametrize(
    ("model", "cause"),
    [(HostReadModel, "synchronizes with the host"), (HostStateModel, "first replay"), (DeviceSyncModel, "capture")],
)
def test_a_step_that_cannot_be_replayed_runs_without_a_graph(model, cause, monkeypatch, capsys):
    monkeypatch.setitem(MODELS, model.name, model)
    run, has_graph = train_and_find_graph(make_gpu_config(model.name), finish=True)
    message = capsys.readouterr().err
    assert not has_graph and "without a CUDA graph" in message and cause in message
    expected, expected_has_graph = train_and_find_graph(make_gpu_config("rd"))
    assert expected_has_graph
    assert read_losses(run.directory) == pytest.approx(read_losses(expected.directory), rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_two_nccl_ranks_replay_a_graph_and_follow_one_process(precision):
    """With a different NCCL_HOSTID for each rank, NCCL accepts two ranks on one GPU and connects them by socket."""
    config = make_gpu_config("rd", precision=precision, steps=20)
    settings = get_random_weight_settings("rd") | {"optim.lr": config.optim.lr}
    settings |= {f"train.{key}": getattr(config.train, key) for key in ("precision", "steps", "batch_size")}
    command = sys.executable, ROOT / "launch" / "train.py", *make_flags("rd", "demo", settings), "--out", "two"
    port = {"fp32": "29611", "bf16": "29612"}[precision]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_SOCKET_IFNAME": "lo"}
    script = 'for rank in 0 1; do RANK=$rank LOCAL_RANK=$rank NCCL_HOSTID=host$rank "$@" & done; wait'
    output = start_process("bash", "-c", script, "bash", *command, env=os.environ | shared).communicate(timeout=200)[0]
    assert "on 2 x cuda" in output and "Report:" in output, output
    assert "without a CUDA graph" not in output and "Warning" not in output, output
    expected, _ = train_and_find_graph(config)
    assert read_losses(Path("two")) == pytest.approx(read_losses(expected.directory), rel=0.02)
