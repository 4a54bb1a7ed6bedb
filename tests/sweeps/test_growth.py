"""Whole sweeps through the command, with their trials in this process."""

import shutil
from pathlib import Path

import pytest

from distill import Run, train
from distill.config import read_stored_config
from distill.runs import read_json_lines
from tests.browser import open_page
from tests.support import assert_same_weights, make_flags, make_test_config, read_csv
from tests.sweeps.support import read_trials, run_sweep_command, use_serial_executor, write_study

SETTINGS = {"train.steps": 2, "train.batch_size": 2, "train.validate_at": [1]}


@pytest.fixture(autouse=True)
def serial_executor(monkeypatch):
    use_serial_executor(monkeypatch)


def run_study(text, *flags):
    assert run_sweep_command(write_study(f"{text}\nfinalists: 0"), *flags, "--out", "out") == 0


def get_trial_run(name):
    return Run(Path("out/trials", name, "run-1"))


@pytest.mark.slow
def test_grown_grid_shares_work_and_evaluates_every_trial(dataset_directory):
    flags = make_flags("bsdrd", dataset_directory, SETTINGS)
    run_study("space: {model.lambda3: [0.8], score.sigma: [4]}\nevaluate: all", *flags)
    model_time = get_trial_run("001").model_file.stat().st_mtime_ns
    run_study("space: {model.lambda3: [0.8, 5], score.sigma: [1, 4]}\nevaluate: all", *flags)
    assert get_trial_run("001").model_file.stat().st_mtime_ns == model_time

    rows = read_csv("out/results.csv")
    assert list(rows[0])[:6] == ["trial", "dataset", "seed", "split", "model.lambda3", "score.sigma"]
    points = [("001", "0.8", "4.0"), ("002", "5", "1"), ("003", "0.8", "1"), ("004", "5", "4")]
    expected = [(name, "washer", "0", split, *point) for name, *point in points for split in ("val", "test")]
    assert [tuple(row.values())[:6] for row in rows] == expected
    assert Path("out/results.tex").read_text().count(r"\\") >= 5  # a header and a row for each trial

    has_trained = [(get_trial_run(name).directory / "train.log").exists() for name, *_ in points]
    assert has_trained == [True, True, False, False]
    assert "structural" not in read_json_lines(get_trial_run("002").log_file)[0]
    assert len(list(Path("out/shared").glob("*-structural"))) == 1
    plain_run = train(make_test_config("bsdrd", dataset_directory, SETTINGS | {"model.lambda3": 5}), quiet=True)
    assert_same_weights(get_trial_run("004").directory, plain_run.directory)
    assert float(rows[-1]["aupro"]) == pytest.approx(plain_run.metrics["test"]["aupro"])
    wandb = read_stored_config(get_trial_run("004").config_file).wandb
    assert (wandb.name, wandb.job_type, wandb.tags) == (
        "004 lambda3=5 score.sigma=4 washer seed=0",
        "trial",
        ("study", "washer"),
    )


@pytest.mark.slow
def test_sweep_of_the_default_model_on_two_datasets_gains_a_seed(dataset_directory, monkeypatch):
    monkeypatch.setattr("distill.evaluation.objective.SYNTHETIC_DEFECT_COUNT", 8)
    shutil.copytree(dataset_directory, "ring")
    text = f"""base: {{preset: small, image.size: 56, model.bank_size: 64}}
datasets: [{dataset_directory}, ring]
space: {{model.neighbor_count: [3]}}"""
    run_study(text)
    first_trial = read_trials("out")["001"]
    run_study(f"{text}\nseeds: 2")
    assert read_trials("out")["001"] == first_trial and read_csv("out/trials.csv")[0]["seeds"] == "2"
    with open_page("out/report.html") as page:
        rows = page.locator("table").first.locator("tr").all_inner_texts()
    assert [row.split()[:2] for row in rows[1:]] == [["washer", "winner-1"], ["ring", "winner-2"]]
