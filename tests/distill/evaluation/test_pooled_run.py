"""A run on two categories, one of which has a blank frame among its validation images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from distill import Run, load, train
from distill.data import open_data
from distill.deployment.calibrate import recalibrate
from distill.deployment.evaluate import load_split
from distill.evaluation.evaluator import Validator
from distill.inference.serialization import SavedModel
from distill.reports.tables import print_metrics
from shards.images import decode_image
from tests.browser import open_page
from tests.support import get_error_message, make_test_config, read_csv, run_cli, save_image

BLANK_NAME = "washer/val/good/blank.png"


@pytest.fixture(scope="module")
def source(tmp_path_factory, dataset_directory):
    directory = tmp_path_factory.mktemp("pooled")
    shutil.copytree(dataset_directory, directory / "washer")
    (directory / "washer/val/good").mkdir(parents=True)
    for path in sorted((directory / "washer/train/good").iterdir())[:9]:
        path.rename(directory / "washer/val/good" / path.name)
    for path in (directory / "washer").rglob("*.png"):
        name = path.relative_to(directory / "washer")
        pixels = decode_image(path).swapaxes(0, 1)
        save_image(directory / "inverted" / name, pixels if "ground_truth" in name.parts else 255 - pixels)
    save_image(directory / BLANK_NAME, np.zeros((96, 96, 3), np.uint8))
    return directory


@pytest.fixture(scope="module")
def pooled_run(tmp_path_factory, source):
    config = make_test_config("rd", source, {"data.category": "pooled"})
    return train(config, tmp_path_factory.mktemp("run") / "run", quiet=True)


def test_each_threshold_is_the_highest_accepted_score_of_its_category(pooled_run, capsys):
    calibration = load(pooled_run.directory).metadata.calibration
    rows = read_csv(pooled_run.directory / "validation-scores.csv")
    assert len(rows) == 19 and {row["path"]: row["excluded"] for row in rows if row["excluded"]} == {
        BLANK_NAME: "blank"
    }
    print_metrics(pooled_run.metrics)
    output = capsys.readouterr().out
    assert f"{BLANK_NAME} is a blank frame" in output
    for category in ("washer", "inverted"):
        accepted_rows = [row for row in rows if row["category"] == category and not row["excluded"]]
        highest_row = max(accepted_rows, key=lambda row: float(row["score"]))
        assert calibration.get_threshold(category) == pytest.approx(float(highest_row["score"]), rel=2e-4)
        assert f"The threshold of {category} is the score of {highest_row['path']}." in output
    for row in read_csv(pooled_run.directory / "predictions.csv"):
        assert (row["verdict"] == "defect") == calibration.is_defect(float(row["score"]), Path(row["path"]).parts[0])


def test_excluded_image_does_not_set_the_normalization(pooled_run):
    saved = SavedModel.load(pooled_run.model_file)
    stored_moments = torch.cat([saved.scorer.mean, saved.scorer.std])
    dataset = open_data(saved.config)
    dataset.records = [record for record in dataset.records if record.name != BLANK_NAME]
    Validator(saved.scorer, load_split(saved.metadata, dataset, "val")).fit_normalization()
    torch.testing.assert_close(stored_moments, torch.cat([saved.scorer.mean, saved.scorer.std]))


@pytest.mark.parametrize("category", [None, "inverted"])
@pytest.mark.slow
def test_calibrate_changes_only_the_category_of_its_images(pooled_run, source, category):
    run = Run(Path(shutil.copytree(pooled_run.directory, "run")))
    directory = shutil.copytree(source / "inverted/test/good", Path("camera" if category else "inverted"))
    recalibrate(run, [directory], 0.2, category)
    old, new = (load(each.directory).metadata.calibration for each in (pooled_run, run))
    assert new.by_category["washer"] == old.by_category["washer"]
    assert (new.by_category["inverted"].images, new.by_category["inverted"].requested_rate) == (4, 0.2)


@pytest.mark.slow
def test_eval_of_an_unnamed_category_needs_its_name(pooled_run, source, capsys):
    shutil.copytree(source / "inverted/test/good", "photos/good")
    shutil.copytree(source / "inverted/test/stain", "photos/bad")
    arguments = "eval", pooled_run.directory, "--data", "photos", "--out", "out"
    assert "--category" in get_error_message(capsys, *arguments)
    assert run_cli(*arguments, "--category", "inverted") == 0
    actual, expected = Run(Path("out")).metrics["test"], pooled_run.metrics["test"]
    assert actual["false_alarm_rate"] == expected["by_category"]["inverted"]["false_alarm_rate"]
    assert actual["miss_rate"] == expected["by_defect"]["inverted/stain"]["miss_rate"]


@pytest.mark.slow
def test_report_names_the_excluded_image_and_counts_errors_by_category(pooled_run):
    metrics = pooled_run.metrics["test"]
    with open_page(pooled_run.directory / "report.html") as page:
        assert BLANK_NAME in page.inner_text("body")
        assert page.inner_text("#misses").startswith(f"{round(16 * metrics['miss_rate'])} of 16")
        assert page.inner_text("#false-alarms").startswith(f"{round(8 * metrics['false_alarm_rate'])} of 8")
