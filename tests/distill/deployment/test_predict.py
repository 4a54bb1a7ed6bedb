import errno
import shutil
from pathlib import Path

import pytest
from PIL import Image

from distill import load, train
from distill.deployment.production import image_writer
from distill.inference.serialization import SavedModel
from shards.files import lock_directory
from shards.images import decode_image
from tests.permissions import drop_root_privileges
from tests.support import BIN_DIRECTORY, get_error_message, make_test_config, read_csv, run_cli, run_process, save_image


@pytest.fixture
def image(dataset_directory):
    return Image.open(dataset_directory / "test/stain/000.png")


def test_predict_writes_verdicts_masks_and_boxes_and_continues_after_errors(trained_run, dataset_directory, capsys):
    source = Path(shutil.copytree(dataset_directory / "test", "=photos"))
    save_image(source / "stain/large.jpg", Image.open(source / "stain/000.png").resize((300, 200)))
    (source / "good/broken.png").write_bytes(b"not an image")
    flags = "--overlays", "--masks", "--boxes"
    assert run_cli("predict", trained_run.directory, source, "absent.png", "--out", "output", *flags) == 1
    assert "broken.png: not a PNG" in capsys.readouterr().err
    rows = {row["path"].removeprefix("./=photos/"): row for row in read_csv("output/predictions.csv")}
    assert rows["absent.png"]["warnings"] == "No such file or directory."
    assert [rows.pop(name)["verdict"] for name in ("good/broken.png", "absent.png")] == ["error", "error"]
    assert len(rows) == 13 and {row["verdict"] for row in rows.values()} == {"good", "defect"}
    boxes = read_csv("output/boxes.csv")
    for name, row in rows.items():
        mask = decode_image(Path(f"output/masks/=photos/{name}.png")) > 0
        overlay = decode_image(Path(f"output/overlays/=photos/{name}.png"))
        assert mask.shape == overlay.shape[:2] == decode_image(source / name).shape[:2]
        assert mask.any() == (row["verdict"] == "defect")
        assert mask.sum() == sum(int(box["area"]) for box in boxes if box["path"] == row["path"])
    for row in read_csv(trained_run.directory / "predictions.csv"):
        assert float(rows[row["path"].removeprefix("test/")]["score"]) == pytest.approx(float(row["score"]), abs=1e-4)


def test_predict_reports_aspect_ratio_and_scale(trained_run, image, capsys):
    for name, size in {"large": (960, 960), "ordinary": (96, 96), "wide": (128, 96)}.items():
        save_image(f"photos/{name}.png", image.resize(size))
    assert run_cli("predict", trained_run.directory, "photos", "--out", "output") == 0
    output = capsys.readouterr()
    warning = "128x96 pixels is an aspect ratio of 1.33, but the training images have 1. The verdict is unreliable."
    assert [row["warnings"] for row in read_csv("output/predictions.csv")] == ["", "", warning]
    assert output.err == f"photos/wide.png: {warning}\n"
    assert "1 of 3 images" in output.out and "scale as low as 0.1." in output.out


def test_predict_applies_the_threshold_of_each_category(trained_run, image, capsys):
    saved = SavedModel.load(trained_run.model_file)
    calibration = saved.metadata.calibration
    thresholds = {"nut": -1e6, "bolt": 1e6}
    by_category = {name: calibration.model_copy(update={"threshold": value}) for name, value in thresholds.items()}
    pooled_calibration = calibration.model_copy(update={"by_category": by_category})
    saved.metadata = saved.metadata.model_copy(update={"calibration": pooled_calibration})
    saved.save(Path("pooled.safetensors"))
    for directory in ("photos/bolt", "photos/nut", "unsorted"):
        save_image(f"{directory}/part.png", image)

    message = get_error_message(capsys, "predict", "pooled.safetensors", "photos", "unsorted", "--out", "output")
    assert "unsorted/part.png" in message and "--category" in message and not Path("output").exists()
    assert run_cli("predict", "pooled.safetensors", "photos", "--out", "output") == 0
    assert [row["verdict"] for row in read_csv("output/predictions.csv")] == ["good", "defect"]
    assert run_cli("predict", "pooled.safetensors", "unsorted", "--category", "nut", "--out", "nuts") == 0
    assert [row["verdict"] for row in read_csv("nuts/predictions.csv")] == ["defect"]


def test_names_of_maximum_length_get_distinct_overlays(trained_run, image):
    for index in range(2):
        save_image(f"photos/{'é' * 125}{index}.png", image)
    assert run_cli("predict", trained_run.directory, "photos", "--out", "output", "--overlays", "--masks") == 0
    assert len(list(Path("output/overlays").iterdir())) == len(list(Path("output/masks").iterdir())) == 2


def test_path_too_long_for_an_overlay_keeps_its_verdict(trained_run, image):
    save_image(Path("photos", *["d" * 200] * 19, "part.png"), image)
    output_directory = Path(*["o" * 200] * 2)
    assert run_cli("predict", trained_run.directory, "photos", "--out", output_directory, "--overlays") == 0
    (row,) = read_csv(output_directory / "predictions.csv")
    assert row["verdict"] != "error" and "too long" in row["warnings"]


def test_overlays_below_the_input_directory_are_not_inputs(trained_run, image):
    save_image("photos/part.png", image)
    for name in ("first", "second"):
        assert run_cli("predict", trained_run.directory, "photos", "--out", f"photos/{name}", "--overlays") == 0
    assert [row["path"] for row in read_csv("photos/second/predictions.csv")] == ["photos/part.png"]


def test_failed_predict_can_be_repeated_but_finished_output_is_kept(trained_run, image, capsys, monkeypatch):
    def write_overlays_only(path, pixels):
        if "masks" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        save_image(path, pixels)

    command = (
        "predict",
        trained_run.directory,
        save_image("part.png", image),
        "--out",
        "output",
        "--overlays",
        "--masks",
    )
    with monkeypatch.context() as patch:
        patch.setattr(image_writer, "write_png", write_overlays_only)
        assert "output/masks/part.png.png: No space left" in get_error_message(capsys, *command)
    assert not Path("output/predictions.csv").exists()
    with lock_directory(Path("output")):
        assert "another process" in get_error_message(capsys, *command)
    assert run_cli(*command) == 0
    assert "output" in get_error_message(capsys, *command) and len(read_csv("output/predictions.csv")) == 1


def test_read_only_run_predicts(trained_run, image):
    run_directory = Path(shutil.copytree(trained_run.directory, "run"))
    save_image("part.png", image)
    assert run_cli("predict", run_directory, "part.png", "--out", "expected") == 0
    run_directory.chmod(0o555)
    with drop_root_privileges():
        assert run_cli("predict", run_directory, "part.png") == 0
    run_directory.chmod(0o755)
    (row,), (expected_row,) = read_csv("runs/predict-001/predictions.csv"), read_csv("expected/predictions.csv")
    assert row == expected_row | {"time": row["time"]}


def test_predict_needs_no_cache_network_or_training_data(dataset_directory, monkeypatch):
    source, image_path = shutil.copytree(dataset_directory, "washer"), dataset_directory / "test/good/000.png"
    run = train(make_test_config("mst", source), "run", quiet=True)
    expected_score = load(run.directory).predict(image_path).score
    shutil.rmtree(source)
    for name, value in {"HF_HOME": "empty", "HF_HUB_OFFLINE": "1", "DISTILL_CACHE": "empty"}.items():
        monkeypatch.setenv(name, value)
    run_process(BIN_DIRECTORY / "distill", "predict", Path("run").rename("moved"), image_path, "--out", "output")
    assert float(read_csv("output/predictions.csv")[0]["score"]) == pytest.approx(expected_score, abs=1e-4)
    assert "distill fetch" in run_process(BIN_DIRECTORY / "distill", "train", "--arch", "rd", status=1)
