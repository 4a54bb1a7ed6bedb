import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from distill import Run, load
from distill.inference.serialization import SavedModel
from tests.distill.training.support import make_miniature_config, make_miniature_flags, stop_at_first_sync
from tests.support import (
    get_error_message,
    make_noise_image,
    read_csv,
    run_cli,
    save_image,
)

STAMP = np.s_[4:30, 50:90]
SETTINGS = {"image.tiles": (1, 2), "score.top_share": 0.01}


def stamp_image(path, seed):
    pixels = np.array(Image.open(path))
    pixels[STAMP] = make_noise_image(seed, pixels[STAMP].shape)
    return pixels


@pytest.fixture(scope="module")
def directory(tmp_path_factory, dataset_directory):
    """Holds `run`, which was stopped and then resumed after its mask had moved to moved.png."""
    directory = tmp_path_factory.mktemp("ignore")
    mask = np.zeros((192, 192), np.uint8)  # twice the size of the images
    mask[8:60, 100:180] = 255
    mask_file = save_image(directory / "mask.png", mask)
    stop_at_first_sync(
        make_miniature_config("fast", dataset_directory, SETTINGS | {"data.ignore": str(mask_file)}), directory / "run"
    )
    mask_file.rename(directory / "moved.png")
    flags = make_miniature_flags("fast", dataset_directory, SETTINGS)
    assert run_cli("train", *flags, "--ignore", mask_file, "--out", directory / "run") == 0
    return directory


def test_only_a_change_outside_the_mask_changes_the_prediction(directory, dataset_directory):
    detector, path = load(directory / "run"), dataset_directory / "test/stain/000.png"
    plain, stamped = detector.predict(path), detector.predict(stamp_image(path, 0))
    assert stamped.score == plain.score
    np.testing.assert_array_equal(stamped.anomaly_map, plain.anomaly_map)
    assert plain.anomaly_map[STAMP] == pytest.approx(plain.canvas_map.min())
    assert detector.predict(stamp_image(path, 0)[::-1]).score != plain.score


def test_normalization_counts_only_the_scored_pixels(directory, dataset_directory):
    detector = load(directory / "run")
    names = [row["path"] for row in read_csv(directory / "run/validation-scores.csv") if not row["excluded"]]
    is_scored = ~detector.metadata.geometry.ignored
    pixels = [detector.predict(dataset_directory / name).canvas_map[is_scored] for name in names]
    assert (np.mean(pixels), np.std(pixels)) == pytest.approx((0, 1), abs=1e-3)


def test_eval_needs_no_mask_file_and_no_metric_counts_the_masked_pixels(directory, dataset_directory):
    source = Path(shutil.copytree(dataset_directory, "washer"))
    for seed, path in enumerate(source.glob("test/*/*.png")):
        save_image(path, stamp_image(path, seed))
    for path in source.glob("ground_truth/*/*.png"):
        truth = np.array(Image.open(path))
        truth[STAMP] = 255
        save_image(path, truth)
    assert run_cli("eval", directory / "run", "--data", source, "--out", "eval") == 0
    expected, actual = (Run(path).metrics["test"] for path in (directory / "run", Path("eval")))
    for name in ("image_auroc", "pixel_auroc", "aupro"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-6)


def test_scorer_fills_the_mask_itself(directory):
    scorer = SavedModel.load(directory / "run/model.safetensors").scorer
    canvases = make_noise_image(0, (1, *scorer.geometry.canvas, 3))
    assert scorer.score(canvases)[0] == scorer.score(scorer.geometry.fill_ignored(canvases))[0]


def test_resuming_identifies_the_mask_by_its_pixels(directory, dataset_directory, capsys):
    command = "train", *make_miniature_flags("fast", dataset_directory, SETTINGS), "--out", directory / "run"
    assert run_cli(*command, "--ignore", directory / "moved.png") == 0
    other_mask = save_image("other.png", np.eye(96, dtype=bool))
    assert "another mask" in get_error_message(capsys, *command, "--ignore", other_mask)
    assert "data.ignore (was" in get_error_message(capsys, *command)
