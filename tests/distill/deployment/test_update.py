"""`distill update`, on generated washers."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from distill import load
from distill.data import load_good_images, open_data
from distill.deployment.evaluate import load_split
from distill.inference.serialization import SavedModel
from shards.files import write_csv
from shards.synthetic import write_demo_dataset
from tests.support import get_error_message, make_flags, read_csv, run_cli, save_image


@pytest.fixture(scope="module")
def new_parts(tmp_path_factory):
    """Good washers that `memory_run` has not seen."""
    directory = tmp_path_factory.mktemp("new") / "washer"
    write_demo_dataset(directory, train=70, test=1, side=96)
    return [np.asarray(Image.open(path).convert("RGB")) for path in sorted(directory.glob("train/good/*"))[50:]]


def add_dot(pixels, color, radius=5, opacity=1.0):
    marked = Image.fromarray(pixels)
    ImageDraw.Draw(marked).ellipse((22 - radius, 48 - radius, 22 + radius, 48 + radius), color)
    return np.asarray(Image.blend(Image.fromarray(pixels), marked, opacity))


def save_photos(directory, images):
    return [save_image(f"{directory}/{index}.png", pixels) for index, pixels in enumerate(images)]


def test_false_alarms_pass_afterwards_and_defects_still_fail(memory_run, dataset_directory, new_parts, capsys):
    stamped = [add_dot(pixels, "blue") for pixels in new_parts[:6]]
    photos = save_photos("photos/good", stamped[:5])
    original = memory_run.model_file.read_bytes()
    assert run_cli("update", memory_run.directory, "photos", "--out", "new") == 0
    assert re.search("false alarms: 5 -> [0-3] of 5", capsys.readouterr().out)
    old, new = load(memory_run.directory), load("new")
    assert [prediction.verdict for prediction in new.predict_many(photos)] == 5 * ["good"]
    assert new.predict(stamped[5]).score < 0.6 * old.predict(stamped[5]).score
    assert new.predict(dataset_directory / "test/stain/000.png").verdict == "defect"
    # The printed errors are held out, so their scores exceed those of the photos once they are fitted.
    held_out_score = float(read_csv("new/update.csv")[0]["held_out_score"])
    assert new.predict(photos[0]).score < held_out_score
    assert new.model_id != old.model_id and memory_run.model_file.read_bytes() == original
    flags = make_flags("memory", dataset_directory)
    assert "distill update" in get_error_message(capsys, "train", *flags, "--out", "new")


@pytest.mark.parametrize("has_masks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_missed_defects_raise_the_scores_of_similar_ones(memory_run, new_parts, has_masks, capsys):
    faint = [add_dot(pixels, "red", radius=4, opacity=0.09) for pixels in new_parts]
    save_photos("photos/bad", faint[:8])
    if has_masks:
        save_photos("photos/masks", [add_dot(np.zeros_like(faint[0]), "white", radius=4)] * 8)
    assert run_cli("update", memory_run.directory, "photos", "--out", "new") == 0
    assert "The defects have weight" in capsys.readouterr().out
    old_count, new_count = (
        sum(prediction.verdict == "defect" for prediction in load(run).predict_many(faint[8:]))
        for run in (memory_run.directory, "new")
    )
    assert new_count > old_count
    # The threshold comes from stored patches alone, and equals the one that the images give.
    saved = SavedModel.load(Path("new/model.safetensors"))
    images = load_good_images(load_split(saved.metadata, open_data(saved.config), "val"))
    with saved.scorer.inference():
        canvases, group_ids = images.read_images(range(30)), images.get_group_ids(range(30))
        scores, _ = saved.scorer(saved.scorer.upload(canvases), saved.scorer.upload(group_ids))
    assert saved.metadata.calibration.threshold == pytest.approx(float(scores.max()), rel=1e-2)


def test_defects_that_are_already_found_get_no_weight(memory_run, new_parts, capsys):
    paths = save_photos("photos", [add_dot(pixels, "red", radius=9) for pixels in new_parts[:3]])
    write_csv(Path("corrections.csv"), ("path", "label"), [(path.absolute(), "bad") for path in paths])
    assert run_cli("update", memory_run.directory, "corrections.csv", "--out", "new") == 0
    assert "The defects have no weight" in capsys.readouterr().out
    old, new = (load(run).predict(new_parts[9]) for run in (memory_run.directory, "new"))
    assert (new.score, new.threshold) == (old.score, old.threshold)


def test_a_training_image_that_is_marked_bad_leaves_the_bank_and_the_threshold(memory_run, dataset_directory):
    Path("photos/bad").mkdir(parents=True)
    photo = shutil.copy(dataset_directory / "train/good/000.png", "photos/bad")
    assert run_cli("update", memory_run.directory, "photos", "--out", "new") == 0
    old, new = load(memory_run.directory), load("new")
    assert new.predict(photo).score > old.predict(photo).score
    assert new.metadata.calibration.images == 29


def test_defects_that_set_a_miss_rate_count_with_their_held_out_scores(memory_run, new_parts):
    save_photos("photos/bad", [add_dot(pixels, "red", radius=4, opacity=0.09) for pixels in new_parts[:8]])
    shutil.copytree(memory_run.directory, "run")
    assert run_cli("calibrate", "run", "photos/bad", "--miss-rate", 0.2) == 0
    assert run_cli("update", "run", "photos", "--out", "new") == 0
    calibration, rows = load("new").metadata.calibration, read_csv("new/update.csv")
    assert calibration.threshold == pytest.approx(min(float(row["held_out_score"]) for row in rows), abs=1e-2)
    assert calibration.origin == "manual"


def test_bad_input_is_refused_and_nothing_is_written(memory_run, trained_run, new_parts, capsys):
    def get_message(run, photos):
        return get_error_message(capsys, "update", run.directory, photos, "--out", "new")

    save_photos("photos/good", new_parts[:1])
    assert "--init" in get_message(trained_run, "photos")
    save_photos("photos/bad", new_parts[:1])
    assert "only one is labeled good" in get_message(memory_run, "photos")
    Path("photos/bad/0.png").write_text("not an image")
    assert "photos/bad/0.png" in get_message(memory_run, "photos")
    save_photos("unlabeled", new_parts[:1])
    assert "neither good/" in get_message(memory_run, "unlabeled")
    assert not Path("new").exists()
