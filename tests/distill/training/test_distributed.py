import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from distill import Run
from distill.evaluation.metrics import METRIC_NAMES
from distill.runs import read_json_lines
from distill.training.checkpoint import list_checkpoints, load_checkpoint
from tests.distill.training.first_steps import train_first_steps
from tests.distill.training.support import make_miniature_flags, read_losses
from tests.support import (
    ARCHS,
    ROOT,
    count_logged_steps,
    get_launcher_command,
    read_csv,
    run_cli,
    run_process,
    start_process,
    wait_until,
)

TRAIN_SCRIPT = ROOT / "launch" / "train.py"
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def use_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def read_first_gradient(directory):
    """After one step, Adam's first moment is a fixed multiple of the gradient."""
    tensors = load_checkpoint(list_checkpoints(directory / "checkpoints")[0]).tensors
    return torch.cat([tensors[key].flatten().double() for key in sorted(tensors) if key.startswith("exp_avg/")])


@pytest.mark.parametrize(
    ("config", "processes", "networks", "archs"),
    [
        ("cpu", 2, "miniature", ARCHS),
        pytest.param("cpu", 2, "small", ARCHS, marks=pytest.mark.extended),
        pytest.param("cpu", 4, "small", ["mst", "rd"], marks=pytest.mark.extended),
        pytest.param("multi_gpu", 2, "small", ARCHS, marks=needs_two_gpus),
    ],
)
def test_process_count_changes_neither_gradients_nor_losses(
    config, processes, networks, archs, dataset_directory, monkeypatch
):
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(config == "cpu"))
    script = Path(__file__).with_name("first_steps.py")
    train_first_steps(dataset_directory, "one", networks, *archs)
    run_process(*get_launcher_command(processes, config), script, dataset_directory, "many", networks, *archs)
    for arch in archs:
        one, many = (read_first_gradient(Path(directory, arch)) for directory in ("one", "many"))
        assert (one - many).norm() / one.norm() < 1e-4, arch
        one, many = (read_losses(Path(directory, arch)) for directory in ("one", "many"))
        assert len(one) == 10 and many == pytest.approx(one, abs=1e-3), arch


def list_rank_processes(process):
    return [child for child in psutil.Process(process.pid).children() if str(TRAIN_SCRIPT) in child.cmdline()]


def test_one_signalled_rank_stops_all_and_another_count_resumes(dataset_directory, use_cpu):
    flags = (
        *make_miniature_flags("bsdrd", dataset_directory, {"train.steps": 20, "train.precision": "auto"}),
        "--out",
        "run",
    )
    process = start_process(*get_launcher_command(2), TRAIN_SCRIPT, *flags)
    wait_until(lambda: count_logged_steps("run") > 1, process)
    list_rank_processes(process)[1].send_signal(signal.SIGUSR1)
    assert "Stopped and saved" in process.communicate(timeout=60)[0]
    assert load_checkpoint(list_checkpoints(Path("run/checkpoints"))[-1]).step == count_logged_steps("run") < 20
    assert run_cli("train", *flags) == 0
    assert [row["step"] for row in read_json_lines(Path("run/log.jsonl"))] == list(range(1, 21))


@pytest.mark.parametrize("eval_processes", [2, pytest.param(3, marks=pytest.mark.extended)])
def test_two_processes_train_and_any_count_gives_the_same_metrics(eval_processes, dataset_directory, use_cpu):
    """At this size the validation split is one batch, so some ranks get no image."""
    flags = make_miniature_flags("fast", dataset_directory, {"image.size": (256, 256), "train.steps": 2})
    output = run_process(*get_launcher_command(2), TRAIN_SCRIPT, *flags, "--out", "run")
    assert output.count("image AUROC") == 1 and "Warning" not in output and "nanobind" not in output, output
    assert run_cli("eval", "run", "--out", "one") == 0
    run_process(*get_launcher_command(eval_processes), "-m", "distill.cli", "eval", "run", "--out", "many")
    expected, rows = Run(Path("run")).metrics["test"], read_csv("run/predictions.csv")
    for directory in ("one", "many"):
        actual, actual_rows = Run(Path(directory)).metrics["test"], read_csv(f"{directory}/predictions.csv")
        assert [actual[name] for name in METRIC_NAMES] == pytest.approx(
            [expected[name] for name in METRIC_NAMES], abs=1e-6
        )
        assert [row["path"] for row in actual_rows] == [row["path"] for row in rows] and len(rows) == 12


@pytest.mark.slow
def test_one_dead_rank_ends_the_job_with_its_cause(dataset_directory, use_cpu):
    process = start_process(
        *get_launcher_command(2),
        TRAIN_SCRIPT,
        *make_miniature_flags("fast", dataset_directory, {"train.steps": 5000}),
        "--out",
        "run",
    )
    wait_until(lambda: count_logged_steps("run") > 1, process)
    os.kill(list_rank_processes(process)[1].pid, signal.SIGKILL)
    assert "SIGKILL" in process.communicate(timeout=60)[0] and process.returncode != 0


@pytest.mark.slow
def test_a_hung_rank_ends_the_job_at_the_collective_timeout(dataset_directory, use_cpu, monkeypatch):
    monkeypatch.setenv("DISTILL_COLLECTIVE_TIMEOUT", "15")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    flags = make_miniature_flags("fast", dataset_directory, {"train.steps": 5000})
    process = start_process(*get_launcher_command(2), TRAIN_SCRIPT, *flags, "--out", "run")
    wait_until(lambda: count_logged_steps("run") > 1, process)
    list_rank_processes(process)[1].send_signal(signal.SIGSTOP)
    assert "did not answer within 15 s" in process.communicate(timeout=120)[0] and process.returncode != 0
