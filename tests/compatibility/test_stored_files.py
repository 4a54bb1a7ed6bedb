"""Packs, runs, checkpoints, exports and sweeps of earlier releases open with the same scores."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import distill
from distill.runs import Run, read_json_lines
from distill.signals import EXIT_RESUMABLE, STOP_FILE_VARIABLE
from shards.dataset import ShardDataset
from shards.files import is_output_directory
from tests.compatibility.releases import ARCHS_BY_RELEASE, FIRST_RELEASE, STOPPED_RUNS
from tests.support import TINY_SETTINGS, make_flags, read_csv, run_cli, run_process, start_process, wait_until

pytestmark = pytest.mark.slow

SCORE_TOLERANCE = 1e-3  # scores are in standard deviations of the good images' pixels


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_same_scores(model, expected):
    """`expected` holds a score and a verdict by image path."""
    detector = distill.load(model)
    for image, (score, verdict) in expected.items():
        prediction = detector.predict(image)
        assert (prediction.score, prediction.verdict) == (pytest.approx(score, abs=SCORE_TOLERANCE), verdict), model


def read_predictions(directory):
    return {row["path"]: float(row["score"]) for row in read_csv(directory / "predictions.csv")}


def read_losses(directory):
    return [row["loss"] for row in read_json_lines(Run(directory).log_file)]


def test_pack_opens_with_the_same_hash_and_splits(artifacts):
    index = read_json(artifacts / "pack/index.json")
    dataset = ShardDataset(artifacts / "pack")
    dataset.verify()
    assert dataset.hash == Run(artifacts / "rd").state["data_hash"]
    expected_splits = {record["name"]: record["split"] for record in index["records"]}
    assert {record.name: record.split for record in dataset.records} == expected_splits


def test_models_and_the_export_give_the_same_scores(artifacts):
    scores_by_model = read_json(artifacts / "scores.json")
    assert {"rd", "rd/model.onnx", *STOPPED_RUNS} <= scores_by_model.keys()
    for model, expected in scores_by_model.items():
        assert_same_scores(artifacts / model, expected)


@pytest.mark.parametrize("name", ["rd", "default"], ids=["pack", "source"])
def test_eval_gives_the_same_metrics(name, artifacts):
    assert run_cli("eval", artifacts / name, "--out", "eval") == 0
    expected, actual = Run(artifacts / name).metrics["test"], read_json("eval/metrics.json")["test"]
    assert actual["image_auroc"] == expected["image_auroc"]
    assert read_predictions(Path("eval")) == pytest.approx(read_predictions(artifacts / name), abs=SCORE_TOLERANCE)


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_stopped_run_resumes_from_its_command_on_the_same_split(name, artifacts, monkeypatch):
    directory, reference = shutil.copytree(artifacts / f"stopped-{name}", Path("run")), artifacts / name
    flags = [f"--set={key}={json.dumps(value)}" for key, value in (TINY_SETTINGS | STOPPED_RUNS[name]).items()]
    command = "train", *flags, "--data", artifacts / "photos", "--out", directory
    stored_losses = read_losses(directory)
    assert 0 < len(stored_losses) < len(read_losses(reference))
    with monkeypatch.context() as patch:  # the second attempt reads the config that this version wrote
        patch.setenv(STOP_FILE_VARIABLE, __file__)
        assert run_cli(*command) == EXIT_RESUMABLE
    assert run_cli(*command) == 0
    assert run_cli("train", "--config", reference / "config.yaml", "--out", directory) == 0
    assert read_losses(directory)[: len(stored_losses)] == stored_losses
    assert read_losses(directory) == pytest.approx(read_losses(reference), rel=1e-3)
    assert read_predictions(directory) == pytest.approx(read_predictions(reference), abs=0.05)


def test_python_program_continues_its_run(first_artifacts):
    settings = TINY_SETTINGS | STOPPED_RUNS["paper"] | {"data.source": str(first_artifacts / "photos")}
    assert distill.train(distill.make_config(settings), shutil.copytree(first_artifacts / "paper", "run")).is_finished


def test_compare_shows_the_stored_metrics(first_artifacts, capsys):
    directories = [first_artifacts / arch for arch in ARCHS_BY_RELEASE[FIRST_RELEASE]]
    assert run_cli("compare", *directories, "--metric", "pixel_auroc", "--format", "csv") == 0
    Path("table.csv").write_text(capsys.readouterr().out)
    means = sorted(float(row["mean"]) for row in read_csv("table.csv") if row["category"] == "washer")
    expected = sorted(Run(directory).metrics["test"]["pixel_auroc"] for directory in directories)
    assert means == pytest.approx(expected, abs=1e-4)


def test_output_directories_are_recognized(artifacts):
    others = [path.name for path in artifacts.iterdir() if path.is_dir() and not is_output_directory(path)]
    assert others == ["photos"]


def test_new_export_of_a_stored_run_gives_the_same_scores(first_artifacts):
    shutil.copytree(first_artifacts / "rd", "run")
    assert run_cli("export", "run", "--force") == 0
    assert_same_scores("run/model.onnx", read_json(first_artifacts / "scores.json")["rd"])


def read_trials(directory):
    return {path.parent.name: read_json(path) for path in Path(directory).glob("trials/*/trial.json")}


def test_stopped_sweep_resumes_and_finished_sweep_opens(release_environment, dataset_directory):
    Path("study.yaml").write_text("space: {optim.lr: [1e-3, 2e-3, 5.0e-3]}\nfinalists: 0\nresources: {cpus: 2}\n")
    flags = make_flags("rd", dataset_directory, {"train.steps": 8})
    command = [sys.executable, "-m", "sweeps.run", "study.yaml", *flags, "--out"]
    environment = release_environment | {"DISTILL_STOP_FILE": str(Path("stop").absolute())}
    with start_process(*command, "finished", env=environment) as process:
        try:
            wait_until(Path("finished/trials/002").exists, process, seconds=400)
        finally:
            Path("stop").touch()
        output = process.communicate()[0]
    assert process.returncode == 75, output
    shutil.copytree("finished", "stopped")
    run_process(*command, "finished", env=release_environment)
    expected_trials = read_trials("finished")

    for directory in ("stopped", "finished"):
        run_process(*command, directory)
        trials = read_trials(directory)
        assert trials.keys() == expected_trials.keys()
        for name, expected in expected_trials.items():
            assert (trials[name]["status"], trials[name]["settings"]) == ("finished", expected["settings"])
            assert trials[name]["by_seed"] == pytest.approx(expected["by_seed"], abs=0.02)
        assert Run(Path(directory, "winner")).is_finished
    assert run_cli("compare", "finished/winner") == 0
