import shutil
from pathlib import Path

import pytest

from distill import Run, train
from distill.inference.serialization import SavedModel
from shards.sources.registry import READERS
from tests.support import assert_same_weights, get_error_message, make_flags, make_test_config, read_csv, run_cli


@pytest.fixture
def run(trained_run):
    return Run(Path(shutil.copytree(trained_run.directory, "run")))


@pytest.fixture
def photos_directory(dataset_directory):
    """The training, validation and good test images of `trained_run` in good/, and four defects in bad/."""
    shutil.copytree(dataset_directory / "train/good", "photos/good/earlier")
    shutil.copytree(dataset_directory / "test/good", "photos/good/later")
    shutil.copytree(dataset_directory / "test/stain", "photos/bad")
    return Path("photos")


def remove_validation_digests(run, source=None):
    """Make the model like one of format 1, whose data is at `source`."""
    saved = SavedModel.load(run.model_file)
    saved.metadata.config["data"]["source"] = source or saved.config.data.source
    calibration = saved.metadata.calibration.without_paths()
    saved.metadata = saved.metadata.model_copy(update={"calibration": calibration})
    saved.save(run.model_file)


def list_test_directories(output_directory):
    return [Path(row["path"]).parent.name for row in read_csv(Path(output_directory, "predictions.csv"))]


def test_eval_reproduces_the_metrics_of_training(trained_run):
    assert run_cli("eval", trained_run.directory, "--out", "again") == 0
    assert Run(Path("again")).metrics == trained_run.metrics


@pytest.mark.parametrize("has_stored_digests", [True, False])
def test_training_and_validation_images_are_not_test_images(run, photos_directory, has_stored_digests, capsys):
    if not has_stored_digests:
        remove_validation_digests(run)
    assert run_cli("eval", run.directory, "--data", photos_directory, "--out", "out") == 0
    assert sorted(list_test_directories("out")) == ["bad"] * 4 + ["later"] * 4
    validation_count = run.metrics["val"]["good"]
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert f"{30 - validation_count} images that the model was trained on" in text
        assert f"{validation_count} images that were used for validation" in text


@pytest.mark.slow
def test_copies_in_a_given_test_split_are_left_out(trained_run, dataset_directory):
    source = Path(shutil.copytree(dataset_directory, "washer"))
    shutil.copytree(source / "train/good", source / "test/good/copies")
    assert run_cli("eval", trained_run.directory, "--data", source, "--out", "out") == 0
    assert Run(Path("out")).metrics["test"]["good"] == 4


@pytest.mark.slow
def test_unrecoverable_validation_images_are_not_test_images(run, dataset_directory, capsys):
    remove_validation_digests(run, source=str(Path("deleted").absolute()))
    source = Path(shutil.copytree(dataset_directory, "washer"))
    shutil.copytree(source / "train/good", source / "test/good/copies")
    assert run_cli("eval", run.directory, "--data", source, "--out", "out") == 0
    assert Run(Path("out")).metrics["test"]["good"] == 4
    assert f"{run.metrics['val']['good']} images that may have set the threshold" in capsys.readouterr().out


@pytest.mark.slow
def test_images_of_every_calibration_are_left_out(run, photos_directory):
    later_files = sorted((photos_directory / "good/later").iterdir())
    for file in later_files[:2]:
        assert run_cli("calibrate", run.directory, file, "--false-alarm-rate", 0.5) == 0
    assert run_cli("eval", run.directory, "--data", photos_directory, "--out", "out") == 0
    good_files = [photos_directory / row["path"] for row in read_csv("out/predictions.csv") if row["label"] == "good"]
    assert sorted(good_files) == later_files[2:]


@pytest.mark.slow
def test_manifest_of_test_images_is_scored_whole(trained_run, photos_directory, capsys):
    rows = [f"{file},test,good" for file in photos_directory.glob("good/later/*")]
    rows += [f"{file},test,bad" for file in photos_directory.glob("bad/*")]
    Path("list.csv").write_text("\n".join(["image,split,label", *rows]))
    assert run_cli("eval", trained_run.directory, "--data", "list.csv", "--out", "out") == 0
    assert len(read_csv("out/predictions.csv")) == 8
    assert "none to train on" in get_error_message(capsys, "train", *make_flags("rd", "list.csv"))


def test_run_of_one_category_evaluates_a_directory_without_categories(dataset_directory, photos_directory):
    config = make_test_config("fast", dataset_directory, {"data.category": "washer", "train.steps": 1})
    assert run_cli("eval", train(config, quiet=True).directory, "--data", photos_directory, "--out", "out") == 0
    assert Run(Path("out")).metrics["test"]["defective"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["rd", "memory"])
def test_other_scoring_equals_training_with_it(arch, dataset_directory):
    run = train(make_test_config(arch, dataset_directory), "run", quiet=True)
    settings = {"score.sigma": 1, "score.top_share": 0.05, "score.false_alarm_rate": 0.3}
    expected = train(SavedModel.load(run.model_file).config.with_overrides(settings), "expected", quiet=True)
    files = {file: file.read_bytes() for file in run.directory.iterdir() if file.is_file()}
    assert run_cli("eval", run.directory, *(f"--set={key}={value}" for key, value in settings.items())) == 0
    actual = Run(max(run.directory.glob("eval-*")))
    for key in ("calibration", "val", "test"):
        assert actual.metrics[key] == expected.metrics[key] != run.metrics[key]
    assert_same_weights(actual.directory, expected.directory)
    assert files == {file: file.read_bytes() for file in files}


def test_only_score_keys_can_be_set(run, capsys):
    for assignment, message in [
        ("optim.lr=1", "needs `distill train`"),
        ("score.sigm=1", "'score.sigma'"),
        ("score.sigma=-1", "score.sigma: "),
    ]:
        assert message in get_error_message(capsys, "eval", run.directory, "--set", assignment)


def test_other_data_is_listed_once_and_does_not_set_the_threshold(run, photos_directory, monkeypatch):
    listed_names = []
    read_visa = READERS["visa"]  # the first reader that `list_source` tries
    monkeypatch.setitem(READERS, "visa", lambda path: listed_names.append(path.name) or read_visa(path))
    assert run_cli("eval", run.directory, "--data", photos_directory, "--set", "score.sigma=4", "--out", "out") == 0
    assert listed_names == ["photos", "washer"]
    assert Run(Path("out")).metrics["calibration"]["threshold"] == run.metrics["calibration"]["threshold"]


@pytest.mark.slow
def test_run_without_validation_images_scores_each_new_image_once(dataset_directory, photos_directory):
    run = train(make_test_config("rd", dataset_directory, {"data.val_fraction": 0, "train.steps": 1}), quiet=True)
    assert run.metrics["val"]["is_in_sample"]
    shutil.rmtree(photos_directory / "good/earlier")
    assert run_cli("eval", run.directory, "--data", photos_directory, "--set", "score.sigma=1", "--out", "out") == 0
    assert sorted(list_test_directories("out")) == ["bad"] * 4 + ["later"] * 4
    assert Run(Path("out")).metrics["test"]["stated_false_alarm_rate"] is None
