import json
import resource
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from distill import Detector, Run, UserError, load, train
from distill.deployment.calibrate import recalibrate, replace_calibration
from distill.deployment.evaluate import load_split, open_run_data
from distill.deployment.good_images import list_labeled_files
from distill.deployment.refit import refit_calibration
from distill.evaluation.evaluator import score_split
from distill.inference.serialization import SavedModel
from distill.inference.threshold import Calibration
from shards.images import decode_image, hash_pixels
from shards.synthetic import write_demo_dataset
from tests.support import get_error_message, make_noise_image, make_test_config, run_cli, save_image


@pytest.fixture
def run(trained_run):
    """A writable copy of `trained_run`, with a placeholder for an export."""
    directory = Path(shutil.copytree(trained_run.directory, "run"))
    (directory / "model.onnx").write_text("export")
    return Run(directory)


@pytest.fixture(scope="module")
def camera_directory(tmp_path_factory):
    """20 good images that `trained_run` has not seen. ../../test has 5 good and 10 defective ones."""
    directory = tmp_path_factory.mktemp("camera")
    write_demo_dataset(directory, train=20, test=5, side=96, seed=1)
    return directory / "train/good"


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_calibration_gives_the_rate_and_archives_the_exports(run, camera_directory, dataset_directory, capsys):
    previous = load(run.directory).metadata.calibration
    training_directory = dataset_directory / "train/good"
    new_count = 30 - len(SavedModel.load(run.model_file).trained_on)
    message = get_error_message(capsys, "calibrate", run.directory, training_directory)
    assert f"there are {new_count} ({30 - new_count} training images" in message

    assert run_cli("calibrate", run.directory, camera_directory, "--false-alarm-rate", 0.2) == 0
    detector = load(run.directory)
    calibration = detector.metadata.calibration
    verdicts = [prediction.verdict for prediction in detector.predict_many(list(calibration.files))]
    assert (calibration.images, verdicts.count("defect")) == (20, 3)
    assert detector.predict(calibration.threshold_image).score == pytest.approx(calibration.threshold, rel=2e-4)
    assert calibration.threshold_image in capsys.readouterr().out
    archive = run.directory / "calibrations/previous-001"
    assert json.loads((archive / "calibration.json").read_text())["threshold"] == previous.threshold
    assert [path.parent for path in run.directory.rglob("*.onnx")] == [archive]


def refit(run, detector, **options):
    saved = SavedModel.load(run.model_file)
    validation_images = load_split(saved.metadata, open_run_data(run, saved), "val")
    return refit_calibration(detector, saved.metadata.calibration, validation_images, **options)


def double_scores(detector):
    return Detector(detector.metadata, lambda canvases: [2 * output for output in detector.backend(canvases)])


def test_manual_threshold_states_its_rate_and_can_be_undone(run, capsys):
    previous = load(run.directory)
    scores = previous.metadata.calibration.reference_scores
    threshold = (scores[3] + scores[4]) / 2
    assert run_cli("calibrate", run.directory, "--threshold", threshold) == 0
    assert "It rejects 2 of 6 good parts, for a false-alarm rate of 42.9%" in capsys.readouterr().out
    detector = load(run.directory)
    assert (detector.threshold, detector.model_id) == (threshold, previous.model_id)
    assert detector.calibration_id != previous.calibration_id and not (run.directory / "model.onnx").exists()

    refitted = refit(run, double_scores(detector))
    assert refitted.threshold == threshold
    assert refitted.reference_scores == pytest.approx([2 * score for score in scores], abs=1e-3)

    assert "stored the scores of 6" in get_error_message(capsys, "calibrate", run.directory, "--false-alarm-rate", 0.1)
    assert run_cli("calibrate", run.directory, "--false-alarm-rate", 0.15) == 0
    assert load(run.directory).threshold == previous.threshold


def test_miss_rate_sets_the_threshold_below_a_defect(run, camera_directory, capsys):
    photos = Path(shutil.copytree(camera_directory.parents[1], "photos"))
    save_image(photos / "test/stain/black.png", np.zeros((96, 96), np.uint8))
    message = get_error_message(capsys, "calibrate", run.directory, photos / "test", "--miss-rate", 0.05)
    assert "needs 19 defective parts that the model has not trained on, but there are 10" in message

    assert run_cli("calibrate", run.directory, photos, "--miss-rate", 0.3) == 0
    output, detector = capsys.readouterr().out, load(run.directory)
    defects, good_parts = (
        list(detector.predict_many(sorted(photos.glob(pattern)))) for pattern in ("test/s*/0*.png", "*/good/*.png")
    )
    # A new defect falls below the third of 10 with probability 3 / 11.
    assert detector.threshold == pytest.approx(sorted(defect.score for defect in defects)[2], rel=2e-4, abs=2e-4)
    assert [defect.verdict for defect in defects].count("good") == 2
    assert "from 10 defective images, for a miss rate of 27.3%" in output and "black.png: a blank frame" in output
    assert f"It rejects {[part.verdict for part in good_parts].count('defect')} of 25 good parts" in output
    assert "photos" not in detector.metadata.redact().to_json()
    assert refit(run, double_scores(detector)).threshold == pytest.approx(2 * detector.threshold, abs=1e-3)


def test_pooled_model_changes_the_given_category_or_all(run, dataset_directory):
    saved = SavedModel.load(run.model_file)
    replace_calibration(run, saved, Calibration.combine(dict.fromkeys(("bolt", "nut"), saved.metadata.calibration)))
    shutil.copytree(dataset_directory / "test/stain", "photos/nut/bad")
    recalibrate(run, [], None, threshold=7)
    recalibrate(run, [Path("photos")], None, miss_rate=0.2)
    detector = load(run.directory)
    lowest_score = min(prediction.score for prediction in detector.predict_many(list(Path("photos").rglob("*.png"))))
    thresholds = [detector.metadata.calibration.get_threshold(category) for category in ("bolt", "nut")]
    assert thresholds == [7, pytest.approx(lowest_score, rel=2e-4, abs=2e-4)]
    with pytest.raises(UserError, match="has none for 'washer'"):
        recalibrate(run, [], None, "washer", threshold=7)


def test_skipped_files_are_named(run, camera_directory, dataset_directory):
    photos = Path(shutil.copytree(camera_directory, "photos"))
    shutil.copy(photos / "000.png", photos / "copy.png")
    (photos / "frame.dng").write_text("raw")
    trained_on = SavedModel.load(run.model_file).trained_on
    training_files = dataset_directory.glob("train/good/*")
    shutil.copy(next(f for f in training_files if hash_pixels(decode_image(f)) in trained_on), photos / "old.png")
    output = "\n".join(recalibrate(run, [photos], None))
    assert "photos/copy.png: is a copy of photos/000.png" in output and "photos/frame.dng: not an image" in output
    assert "photos/old.png: shows a part that the model was trained on" in output


def test_input_checks_follow_a_new_camera_until_the_next_calibration(run, camera_directory):
    for path in camera_directory.iterdir():
        save_image(f"dark/{path.name}", decode_image(path) // 2)
    dark_frame = decode_image(camera_directory.parents[1] / "test/good/000.png") // 2
    assert "20 of 20 good images fail the input checks (exposure)" in "".join(recalibrate(run, [Path("dark")], None))
    detector = load(run.directory)
    assert [detector.predict(frame).input_faults for frame in (dark_frame, dark_frame // 2)] == [(), ("exposure",)]
    recalibrate(run, [camera_directory], None)
    assert load(run.directory).predict(dark_frame).input_faults == ("exposure",)


@pytest.mark.slow
def test_banked_images_calibrate_only_held_out(dataset_directory):
    run = train(make_test_config("memory", dataset_directory), "memory", quiet=True)
    with pytest.raises(UserError, match=r"there are 0 \(30 training images"):
        recalibrate(run, [dataset_directory / "train/good"], 0.5)
    detector, scorer = load(run.directory), SavedModel.load(run.model_file).scorer
    with pytest.raises(ValueError, match="score_held_out is required"):
        refit(run, detector)
    refitted = refit(run, detector, score_held_out=partial(score_split, scorer))
    assert (refitted.images, refitted.threshold) == (30, pytest.approx(detector.threshold, abs=1e-3))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Give PHOTOS"),
        (["--miss-rate", 0.1], "needs PHOTOS"),
        (["--threshold", "nan"], "finite"),
        (["photos", "--miss-rate", "nan"], "finite"),
        (["--threshold", 1, "--false-alarm-rate", 0.1], "Give only one"),
    ],
)
def test_incomplete_or_conflicting_flags_are_refused(capsys, arguments, expected_message):
    assert expected_message in get_error_message(capsys, "calibrate", "run", *arguments)


def test_outliers_are_named_and_do_not_set_the_threshold(run, camera_directory):
    recalibrate(run, [camera_directory], None)
    expected_threshold = load(run.directory).threshold
    save_image("extra/black.png", np.zeros((96, 96, 3), np.uint8))
    save_image("extra/other-product.png", make_noise_image(0, (96, 96, 3)))
    output = "\n".join(recalibrate(run, [camera_directory, Path("extra")], None))
    assert "extra/black.png is a blank frame" in output and "extra/other-product.png scores far above" in output

    detector = load(run.directory)
    assert detector.threshold == pytest.approx(expected_threshold, abs=1e-4)
    assert refit(run, detector).threshold == pytest.approx(expected_threshold, abs=1e-4)


@pytest.mark.slow
def test_shots_of_one_part_count_once(run, camera_directory):
    rng = np.random.default_rng(0)
    for path in sorted(camera_directory.iterdir())[:10]:
        for shot_index in range(3):
            pixels = decode_image(path) + rng.normal(0, 1, (96, 96, 3))
            save_image(f"bursts/{shot_index}-{path.name}", pixels.clip(0, 255).round().astype(np.uint8))
    with pytest.raises(UserError, match=r"needs 19 good parts .* there are 10, in 30 images"):
        recalibrate(run, [Path("bursts")], None)
    recalibrate(run, [Path("bursts")], 0.1)
    calibration = load(run.directory).metadata.calibration
    assert (calibration.images, calibration.parts, calibration.supported_rate) == (30, 10, pytest.approx(1 / 11))


@pytest.mark.parametrize(
    ("inputs", "good_files", "other_files"),
    [
        (["new"], ["new/good/a.png", "new/good/day/b.png"], ["new/Bad/a.png", "new/masks/good/a.png", "new/c.png"]),
        (["new"], ["new/a.png", "new/day/b.png"], ["new/day/NG/a.png", "new/a_mask.png"]),
        (["new"], ["new/train/good/a.png", "new/test/good/a.png"], ["new/test/scratch/a.png"]),
        (["new/ok", "new/bad", "new/bad/a.png"], ["new/ok/a.png"], ["new/bad/a.png"]),
        (["anomaly"], ["anomaly/good/a.png"], []),
    ],
)
def test_defects_and_masks_are_not_good_images(inputs, good_files, other_files):
    for file in good_files + other_files:
        save_image(file, make_noise_image(0))
    files = list_labeled_files([Path(name) for name in inputs])
    assert (sorted(files.good), files.defects) == (sorted(good_files), [])
    counts = [line.split()[2] for line in files.left_out_lines]
    assert sum(int(count) if count.isdigit() else 1 for count in counts) == len(other_files)


@pytest.mark.parametrize(
    ("inputs", "good_files", "defect_files", "other_files"),
    [
        (["new"], ["new/good/a.png"], ["new/NG/dent/a.png"], ["new/NG/masks/a.png", "new/NG/dent/a_mask.png"]),
        (["new"], ["new/test/ok/a.png"], ["new/test/dent/a.png"], ["new/ground_truth/dent/a.png", "new/test/a.png"]),
        (["new"], ["new/a.png"], ["new/bad/a.png"], []),
        (["new/good", "new/dent"], ["new/good/a.png"], ["new/dent/a.png"], []),
        (["good"], ["good/a.png"], [], []),
    ],
)
def test_defects_are_found_for_a_miss_rate(inputs, good_files, defect_files, other_files):
    for file in good_files + defect_files + other_files:
        save_image(file, make_noise_image(0))
    files = list_labeled_files([Path(name) for name in inputs], with_defects=True)
    assert (files.good, files.defects) == (good_files, defect_files)


def test_failed_write_leaves_the_run_unchanged(run, camera_directory):
    expected_tree, limits = read_tree(run.directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UserError, match=r"^run/model\.safetensors: could not be written"):
            recalibrate(run, [camera_directory], None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(run.directory) == expected_tree


@pytest.mark.slow
def test_failed_rename_restores_the_exports(run, camera_directory, monkeypatch):
    expected_tree, replace_path = read_tree(run.directory), Path.replace

    def fail_on_model_file(path, target):
        if target == run.model_file:
            raise KeyboardInterrupt
        return replace_path(path, target)

    monkeypatch.setattr(Path, "replace", fail_on_model_file)
    with pytest.raises(KeyboardInterrupt):
        recalibrate(run, [camera_directory], None)
    assert read_tree(run.directory) == expected_tree


def test_category_is_refused_for_a_model_with_one_threshold(run, camera_directory):
    with pytest.raises(UserError, match="none for the category 'bolt'"):
        recalibrate(run, [camera_directory], None, category="bolt")
