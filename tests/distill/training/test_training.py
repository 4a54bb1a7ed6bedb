import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from distill import Run, load, make_config, train
from distill.evaluation.metrics import METRIC_NAMES
from distill.inference.serialization import read_training_digests
from distill.runs import read_json_lines
from distill.training.checkpoint import list_checkpoints, load_checkpoint
from tests.distill.training.support import (
    assert_same_checkpoint,
    make_miniature_config,
    make_miniature_flags,
    read_losses,
    stop_at_first_sync,
)
from tests.support import (
    ROOT,
    assert_same_weights,
    get_error_message,
    read_csv,
    run_cli,
)


def test_run_directory_holds_a_model_that_has_learned(trained_run):
    log, metrics = read_json_lines(trained_run.log_file), trained_run.metrics
    assert [row["step"] for row in log] == list(range(1, 61))
    assert log[-1]["loss"] < log[0]["loss"] / 3
    assert metrics["test"]["pixel_auroc"] > 0.85 and all(0 <= metrics["test"][name] <= 1 for name in METRIC_NAMES)
    assert metrics["val"]["image_auroc"] is None and set(metrics["test"]["by_defect"]) == {"scratch", "stain"}
    assert metrics["calibration"]["supported_rate"] == pytest.approx(1 / 7)
    assert len(read_csv(trained_run.directory / "predictions.csv")) == 12
    assert (
        make_config(file=trained_run.config_file).model_dump(mode="json") == load(trained_run.directory).metadata.config
    )


def test_the_test_split_changes_nothing_in_the_model(dataset_directory):
    shutil.rmtree(Path(shutil.copytree(dataset_directory, "washer")) / "test")
    first, second = (train(make_miniature_config("bsdrd", data), quiet=True) for data in (dataset_directory, "washer"))
    assert (first.directory, second.directory) == (Path("runs/bsdrd-001"), Path("runs/bsdrd-002"))
    assert_same_weights(first.directory, second.directory)
    assert first.metrics["calibration"] == second.metrics["calibration"]
    assert {"gate_mean", "gate_std", "freqcc"} <= read_json_lines(first.log_file)[0].keys()


def train_and_read_losses(arch, dataset_directory, settings):
    return read_losses(
        train(make_miniature_config(arch, dataset_directory, settings), quiet=True, finish=False).directory
    )


def test_accumulation_and_the_teacher_cache_keep_the_result(dataset_directory):
    plain = train_and_read_losses("fast", dataset_directory, {"train.steps": 8, "train.cache_teacher": False})
    assert train_and_read_losses("fast", dataset_directory, {"train.steps": 8, "train.accumulate": 2}) == pytest.approx(
        plain, abs=1e-4
    )


@pytest.mark.parametrize("arch", ["rd", "bsdrd"])
def test_cached_resnet_features_keep_the_result(dataset_directory, arch):
    unaugmented = {"train.steps": 8, "augment.flip": False, "augment.min_area": 1, "optim.lr": 1e-4}
    plain = train_and_read_losses(arch, dataset_directory, unaugmented | {"train.cache_teacher": False})
    assert train_and_read_losses(arch, dataset_directory, unaugmented) == pytest.approx(plain, abs=1e-3)


def test_intermediate_validation_does_not_change_the_weights(dataset_directory):
    train(make_miniature_config("rd", dataset_directory), "plain", quiet=True, finish=False)
    validated = train(
        make_miniature_config("rd", dataset_directory, {"train.validate_at": [0.5, 1]}),
        "validated",
        quiet=True,
        finish=False,
    )
    assert [(row["step"], row["synthetic"]) for row in read_json_lines(validated.validation_file)] == [
        (2, True),
        (4, True),
    ]
    assert_same_checkpoint("plain", "validated")


def test_several_categories_require_the_category_flag(dataset_directory, capsys):
    for name in ("a", "b"):
        shutil.copytree(dataset_directory, f"set/{name}")
    assert "--category" in get_error_message(capsys, "train", *make_miniature_flags("fast", "set"))
    assert (
        run_cli(
            "train", *make_miniature_flags("fast", "set", {"image.crop": 0.8}), "--category", "pooled", "--out", "run"
        )
        == 0
    )
    assert set(Run(Path("run")).metrics["test"]["by_category"]) == {"a", "b"}


def test_divergence_names_its_cause_and_saves_a_finite_state(dataset_directory, capsys):
    line = get_error_message(
        capsys, "train", *make_miniature_flags("mmr", dataset_directory, {"optim.lr": 1e30}), "--out", "run"
    )
    run = Run(Path("run"))
    assert "diverged: at step" in line and "loss is nan" in line and run.state["error"] in line
    assert load_checkpoint(list_checkpoints(run.checkpoint_directory)[-1]).is_finite() and not run.is_finished
    assert np.isfinite([row["loss"] for row in read_json_lines(run.log_file)]).all()


def test_run_records_its_software_and_the_time_of_each_attempt(dataset_directory):
    config = make_miniature_config("fast", dataset_directory)
    stop_at_first_sync(config, "run")
    assert Run(Path("run")).state["finished_at"] is None
    state = train(config, "run", quiet=True).state
    head = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert (state["commit"] or "").removesuffix("-dirty") == head
    assert state["versions"]["torch"] == version("torch")
    first, second = state["attempts"]
    assert state["started_at"] == first["started_at"] <= second["started_at"] <= state["finished_at"]
    assert 0 < first["seconds"] < state["seconds"] == pytest.approx(first["seconds"] + second["seconds"])


def test_paper_preset_trains_on_every_image_and_states_no_false_alarm_rate(dataset_directory, capsys):
    assert run_cli("train", *make_miniature_flags("rd", dataset_directory, {"preset": "paper"}), "--out", "run") == 0
    output, run = capsys.readouterr().out, Run(Path("run"))
    assert "30 train, 0 val, 12 test" in output and "false-alarm rate is unknown" in output
    assert len(read_training_digests(run.model_file)) == 30
    assert run.metrics["calibration"]["supported_rate"] is run.metrics["test"]["stated_false_alarm_rate"] is None
    assert run.metrics["calibration"]["threshold_image"].startswith("train/")


def test_flags_that_the_model_does_not_use_get_a_note_and_may_change(dataset_directory, capsys):
    _, _, *flags = make_miniature_flags("memory", dataset_directory)  # without --arch
    assert run_cli("train", *flags, "--steps", 10, "--batch-size", 16, "--out", "run") == 0
    assert (
        "memory takes no gradient steps, so it does not use train.batch_size, train.steps." in capsys.readouterr().out
    )
    assert run_cli("train", *flags, "--out", "run") == 0
