import shutil
from pathlib import Path

import pytest

from distill import Run, load, train
from distill.cli.retrain import retrain
from distill.deployment.calibrate import recalibrate, replace_calibration
from distill.deployment.retrain import promote_run
from distill.inference.serialization import SavedModel
from distill.inference.threshold import Calibration
from shards.synthetic import write_demo_dataset
from tests.support import make_test_config

pytestmark = pytest.mark.slow

LATEST = Path("runs/latest")


def copy_run(run, name):
    return Run(Path(shutil.copytree(run.directory, f"runs/{name}")))


def test_latest_moves_only_to_a_model_that_is_no_worse(trained_run, dataset_directory):
    config = make_test_config("rd", dataset_directory, {"train.steps": 1, "image.size": (96, 96)})
    untrained_run = train(config, "runs/first", quiet=True)
    steps = [
        (untrained_run, "first", "no earlier model"),
        (untrained_run, "first", "was trained on this data"),
        (copy_run(trained_run, "better"), "better", "is no worse"),
        (untrained_run, "better", "is worse"),
        (untrained_run, "better", "compared with it before"),
        (copy_run(trained_run, "equal"), "equal", "is no worse"),
    ]
    for run, expected_target, expected_reason in steps:
        (line,) = promote_run(run, inherit_rates=True)
        assert expected_reason in line and LATEST.readlink() == Path(expected_target)


def test_latest_stays_if_it_was_trained_on_all_validation_images(trained_run):
    old_run = copy_run(trained_run, "old")
    saved = SavedModel.load(old_run.model_file)
    saved.trained_on = {*saved.trained_on, *saved.metadata.calibration.validation_digests}
    saved.save(old_run.model_file)
    LATEST.symlink_to("old")
    assert "cannot be compared" in promote_run(copy_run(trained_run, "new"), inherit_rates=True)[-1]
    assert LATEST.readlink() == Path("old")


def test_latest_stays_if_the_new_run_has_too_few_parts_for_its_rate(trained_run):
    write_demo_dataset(Path("camera"), train=20, test=0, side=96, seed=1)
    recalibrate(copy_run(trained_run, "old"), [Path("camera/train/good")], 0.05)
    LATEST.symlink_to("old")
    assert "needs 19 good validation parts" in promote_run(copy_run(trained_run, "new"), inherit_rates=True)[-1]
    assert LATEST.readlink() == Path("old")


@pytest.mark.parametrize(
    ("flags", "expected_flag", "expected_rate"),
    [([], "--set=score.false_alarm_rate=0.4\n", 0.4), (["--config", "rate.yaml"], "", 0.05)],
)
def test_calibrated_rate_is_kept_unless_the_flags_set_one(
    trained_run, dataset_directory, capsys, flags, expected_flag, expected_rate
):
    Path("rate.yaml").write_text("score: {false_alarm_rate: 0.05}")
    recalibrate(copy_run(trained_run, "old"), [dataset_directory / "test/good"], 0.4)
    LATEST.symlink_to("old")
    capsys.readouterr()
    retrain.main(["rate", "runs/new", *flags], standalone_mode=False)
    assert capsys.readouterr().out == expected_flag

    copy_run(trained_run, "new")  # as if its training had started before the calibration
    retrain.main(["promote", "runs/new", *flags], standalone_mode=False)
    assert LATEST.readlink() == Path("new")
    assert load(LATEST).metadata.calibration.requested_rate == expected_rate


@pytest.mark.parametrize(
    "target", [pytest.param({"threshold": 1000.0}, marks=pytest.mark.extended), {"miss_rate": 0.3}]
)
def test_manual_threshold_and_miss_rate_are_kept(trained_run, dataset_directory, target):
    old_run = copy_run(trained_run, "old")
    recalibrate(old_run, [dataset_directory / "test/stain"] if "miss_rate" in target else [], None, **target)
    LATEST.symlink_to("old")
    promote_run(copy_run(trained_run, "new"), inherit_rates=True)
    assert LATEST.readlink() == Path("new")
    assert load(LATEST).threshold == pytest.approx(load(old_run.directory).threshold, abs=1e-4)


def test_latest_stays_if_its_manual_threshold_rejects_the_good_parts_of_the_new_model(trained_run):
    recalibrate(copy_run(trained_run, "old"), [], None, threshold=load(trained_run.directory).threshold)
    LATEST.symlink_to("old")
    new_run = copy_run(trained_run, "new")
    saved = SavedModel.load(new_run.model_file)
    calibration = Calibration.fit([1000.0] * 6, 0.05, reference_scores=[1000.0] * 6)
    replace_calibration(new_run, saved, calibration)
    assert "raises the false-alarm rate from 14.3% to 100.0%" in promote_run(new_run, inherit_rates=True)[-1]
    assert LATEST.readlink() == Path("old")


def test_models_with_a_bank_are_compared_on_the_new_images():
    write_demo_dataset(Path("data"), train=8, test=1, side=96)
    promote_run(train(make_test_config("memory", "data"), "runs/old", quiet=True), inherit_rates=True)
    write_demo_dataset(Path("more"), train=4, test=0, side=96, seed=1)
    Path("more/train/good").rename("data/train/good/more")
    new_run = train(make_test_config("memory", "data"), "runs/new", quiet=True)
    assert "on the same 4 validation images" in promote_run(new_run, inherit_rates=True)[-1]
