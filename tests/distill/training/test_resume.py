import hashlib
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import timm
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from distill import Run, make_config, train
from distill.signals import StoppedError
from distill.training.checkpoint import list_checkpoints, load_checkpoint
from shards.errors import UserError
from shards.files import lock_directory
from tests.distill.training.support import (
    assert_same_checkpoint,
    make_miniature_config,
    make_miniature_flags,
    read_losses,
    stop_at_first_sync,
)
from tests.support import (
    ARCHS,
    BIN_DIRECTORY,
    assert_same_weights,
    count_logged_steps,
    get_error_message,
    make_noise_image,
    make_test_config,
    run_cli,
    save_image,
    start_process,
    wait_until,
)


@pytest.fixture(autouse=True)
def use_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert Path(first, "log.jsonl").read_text() == Path(second, "log.jsonl").read_text()


@pytest.mark.parametrize("arch", ARCHS)
def test_resumed_run_is_bit_identical(arch, dataset_directory):
    config = make_miniature_config(arch, dataset_directory, {"train.precision": "auto", "train.steps": 8})
    train(config, "uninterrupted", quiet=True, finish=False)
    stop_at_first_sync(config, "resumed")
    (checkpoint,) = list_checkpoints(Path("resumed/checkpoints"))
    assert not any("teacher" in key for key in load_checkpoint(checkpoint).tensors)
    with Path("resumed/log.jsonl").open("a") as log:
        log.write('{"step": 2, "loss": 9}\n{"ste')
    train(config, "resumed", quiet=True, finish=False)
    assert_same_checkpoint("uninterrupted", "resumed")
    assert read_losses("uninterrupted") == read_losses("resumed")


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
def test_signal_saves_the_current_step(name, dataset_directory):
    def send_signal(trainer):
        if trainer.step == 2:
            signal.raise_signal(getattr(signal, name))

    with pytest.raises(StoppedError):
        train(make_miniature_config("fast", dataset_directory), "run", quiet=True, callbacks=[send_signal])
    assert load_checkpoint(list_checkpoints(Path("run/checkpoints"))[-1]).step == count_logged_steps("run") == 2


def test_terminated_command_saves_and_exits_as_resumable(dataset_directory):
    process = start_process(
        BIN_DIRECTORY / "distill",
        "train",
        *make_miniature_flags("fast", dataset_directory, {"train.steps": 5000}),
        "--out",
        "run",
    )
    wait_until(lambda: count_logged_steps("run") > 1, process)
    process.terminate()
    assert "Stopped and saved" in process.communicate(timeout=60)[0] and process.returncode == 75
    assert load_checkpoint(list_checkpoints(Path("run/checkpoints"))[-1]).step == count_logged_steps("run")


def test_other_config_other_data_and_second_writer_are_refused(dataset_directory, capsys):
    source = Path(shutil.copytree(dataset_directory, "washer"))
    stop_at_first_sync(make_miniature_config("fast", source), "run")
    command = "train", *make_miniature_flags("fast", source), "--out", "run"
    assert "seed (was 0, now 1); optim.lr (was" in get_error_message(
        capsys, *command, "--seed", 1, "--set", "optim.lr=1"
    )
    with lock_directory(Path("run")):
        assert "another process" in get_error_message(capsys, *command)
    save_image(source / "train/good/new.png", make_noise_image(0))
    assert "other data" in get_error_message(capsys, *command)
    assert (
        run_cli("train", *make_miniature_flags("fast", dataset_directory), "--out", "run", "--checkpoint-every", 1) == 0
    )
    modified_at = Path("run/model.safetensors").stat().st_mtime_ns
    assert run_cli("train", *make_miniature_flags("fast", dataset_directory), "--out", "run") == 0
    assert (
        "finished already" in capsys.readouterr().out
        and Path("run/model.safetensors").stat().st_mtime_ns == modified_at
    )


@pytest.mark.parametrize("damage", ["truncated", "zeroed"])
def test_resuming_falls_back_from_a_damaged_checkpoint(damage, dataset_directory, capsys):
    config = make_miniature_config("fast", dataset_directory)
    for _ in range(2):
        stop_at_first_sync(config, "run")
    newest = list_checkpoints(Path("run/checkpoints"))[-1]
    first_half = newest.read_bytes()[: newest.stat().st_size // 2]
    newest.write_bytes(first_half if damage == "truncated" else first_half.ljust(newest.stat().st_size, b"\0"))
    train(config, "run")
    output = capsys.readouterr()
    assert f"{newest.name}: damaged" in output.err and "Resuming after step 1." in output.out
    assert_same_run("run", train(config, "uninterrupted", quiet=True).directory)


def test_resuming_identifies_the_teacher_by_its_content(dataset_directory):
    for name in ("original", "changed"):
        save_file(timm.create_model("test_vit").state_dict(), f"{name}.safetensors")
    config = make_miniature_config("fast", dataset_directory, {"model.teacher_weights": "original.safetensors"})
    stop_at_first_sync(config, "run")
    Path("original.safetensors").rename("moved.safetensors")
    Path("changed.safetensors").rename("original.safetensors")
    for weights in ("original.safetensors", "random"):
        with pytest.raises(UserError, match="other pretrained weights for its teacher"):
            train(config.with_overrides({"model.teacher_weights": weights}), "run")
    assert train(config.with_overrides({"model.teacher_weights": "moved.safetensors"}), "run").is_finished


def test_resuming_distinguishes_the_hub_weights_from_others(trained_run):
    config = make_config({"model.teacher_weights": "random"}, trained_run.config_file)
    with pytest.raises(UserError, match="other pretrained weights for its teacher"):
        train(config, shutil.copytree(trained_run.directory, "run"))


def test_a_run_records_the_hub_revision_of_its_weights(trained_run):
    source = trained_run.state["weights"]["teacher"]
    file = hf_hub_download(
        source["repository"], "model.safetensors", revision=source["revision"], local_files_only=True
    )
    assert source["repository"] == "timm/resnet18.tv_in1k" and re.fullmatch("[0-9a-f]{40}", source["revision"])
    assert hashlib.sha256(Path(file).read_bytes()).hexdigest() == source["sha256"]


def test_full_disk_leaves_the_previous_checkpoint(dataset_directory, capsys):
    config = make_miniature_config("fast", dataset_directory)
    stop_at_first_sync(config, "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))  # writes past it fail, as on a full disk
    try:
        line = get_error_message(capsys, "train", *make_miniature_flags("fast", dataset_directory), "--out", "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be written" in line
    assert [file.name for file in Path("run/checkpoints").iterdir()] == ["step-000000001.safetensors"]
    assert_same_run(train(config, "run", quiet=True).directory, train(config, "uninterrupted", quiet=True).directory)


def train_in_environment(environment, config, directory):
    os.environ.update(environment)
    train(config, directory, quiet=True)


@pytest.mark.extended
def test_twenty_kills_do_not_change_the_result(dataset_directory):
    config = make_test_config(
        "rd", dataset_directory, {"train.steps": 90, "train.checkpoint_every": 2, "augment.flip": True}
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distill.training.train"])  # avoids twenty imports of torch

    def start_training(directory):
        process = context.Process(
            target=train_in_environment, args=(dict(os.environ), config, Path(directory).absolute())
        )
        process.start()
        return process

    rng, run, kills_during_save = random.Random(0), Run(Path("killed")), 0
    for kill in range(20):
        process = start_training("killed")
        wait_until(
            lambda step=3 * kill + 3: (
                count_logged_steps("killed") >= step and not list(run.checkpoint_directory.glob(".*"))
            )
        )
        if kill % 2:
            wait_until(lambda: list(run.checkpoint_directory.glob(".*")))
        time.sleep(rng.uniform(0, 0.02 if kill % 2 else 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and len(list_checkpoints(run.checkpoint_directory)) <= 3
        kills_during_save += bool(list(run.checkpoint_directory.glob(".*")))
    assert kills_during_save >= 3
    for directory in ("killed", "uninterrupted"):
        start_training(directory).join()
    assert_same_run("uninterrupted", "killed")
