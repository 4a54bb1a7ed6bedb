"""Exports of other models than that of `trained_run`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from distill import load, train
from distill.inference.onnx_runtime import open_session
from shards.images import decode_image, to_rgb
from shards.synthetic import write_demo_dataset
from tests.distill.deployment.export_support import (
    TELEMETRY_CHECK,
    assert_no_private_text,
    assert_raw_frames_agree,
    assert_scores_agree,
    open_runtime,
    reuse_graphs,
)
from tests.support import ARCHS, make_square_mask, make_test_config, run_cli, run_process, save_image


def check_int8_export(run_directory, export_file, images):
    """It must be small, score near the float model, and score an image alone as in a batch."""
    weights_file = export_file.with_suffix(".bin") if export_file.suffix == ".xml" else export_file
    assert weights_file.stat().st_size < (run_directory / "model.safetensors").stat().st_size / 2.5
    original, quantized = load(run_directory), load(export_file)
    expected, actual = ([each.score for each in model.predict_many(images)] for model in (original, quantized))
    assert actual == pytest.approx(expected, abs=0.1 * max(expected))
    assert quantized.threshold == pytest.approx(original.threshold, rel=0.15)
    frames, run_frames = np.stack([Image.open(path) for path in images]), open_runtime(export_file)
    assert run_frames(frames[:1])[0] == pytest.approx(run_frames(frames)[0][:1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.int8.onnx", pytest.param("model.int8.xml", marks=pytest.mark.extended)])
def test_int8_export_of_a_memory_bank_is_calibrated_on_held_out_scores(memory_run, dataset_directory, name):
    assert run_cli("export", memory_run.directory, "--int8", "--out", name) == 0
    check_int8_export(memory_run.directory, Path(name), sorted(dataset_directory.glob("test/*/*.png"))[::3])
    original, quantized = (load(path).metadata.calibration for path in (memory_run.directory, name))
    assert quantized.threshold != original.threshold
    assert (quantized.id, quantized.images) == (original.id, original.images)


def test_export_of_a_cropping_model_agrees(dataset_directory):
    settings = {"image.crop": 0.875, "model.wavelet": "db2", "model.structural": False, "train.steps": 1}
    run = train(make_test_config("bsdrd", dataset_directory, settings), quiet=True)
    assert run_cli("export", run.directory) == 0
    assert_scores_agree(run.directory, run.directory / "model.onnx", sorted(dataset_directory.glob("test/*/*.png")))


@pytest.mark.extended
@pytest.mark.parametrize("arch", ["memory", *ARCHS])
def test_every_export_agrees_with_tiles_and_an_ignore_mask(arch, dataset_directory):
    mask = save_image("ignore.png", make_square_mask(shape=(96, 96)))
    size = (56, 84) if arch == "memory" else (64, 96)
    settings = {"image.size": size, "image.tiles": (1, 2), "data.ignore": str(mask)}
    directory = train(make_test_config(arch, dataset_directory, settings), quiet=True).directory
    images = sorted(dataset_directory.glob("test/*/*.png"))
    with reuse_graphs({}):
        for name in ("model.onnx", "model.xml"):
            assert run_cli("export", directory, "--out", name) == 0
            assert_scores_agree(directory, name, images)
            assert_raw_frames_agree(directory, Path(name), images[::3])
        for name in ("model.int8.onnx", "model.int8.xml"):
            assert run_cli("export", directory, "--int8", "--out", name) == 0
            check_int8_export(directory, Path(name), images[::3])
    assert_raw_frames_agree("model.int8.onnx", Path("model.int8.onnx"), images[::3])
    onnx.checker.check_model("model.int8.onnx")


@pytest.mark.extended
def test_pooled_exports_have_a_threshold_for_each_category():
    categories = {"nut": 1, "bolt": 2}
    for category, seed in categories.items():
        write_demo_dataset(Path("parts", category), train=20, test=2, side=64 * seed, seed=seed)
    settings = {"data.category": "pooled", "wandb.entity": "acme-corporation", "wandb.mode": "off"}
    run_directory = train(make_test_config("rd", "parts", settings), "run", quiet=True).directory
    code = "from distill.cli import main; main()"
    output = run_process(sys.executable, "-c", TELEMETRY_CHECK + code, "export", run_directory, "--int8")
    assert "warn" not in output.lower()
    assert run_cli("export", run_directory) == 0
    assert_scores_agree(run_directory, run_directory / "model.onnx", sorted(Path("parts").glob("*/test/*/*.png")))

    original = load(run_directory).metadata.calibration
    for name in ("model.onnx", "model.int8.onnx"):
        assert_no_private_text(run_directory / name, "acme-corporation")
        session, metadata = open_session(run_directory / name)
        assert {output.name for output in session.get_outputs()[2:]} == {"is_defect/nut", "is_defect/bolt"}
        assert metadata.calibration.id == original.id
        for category in categories:
            threshold = metadata.calibration.get_threshold(category)
            assert (threshold == original.get_threshold(category)) == (name == "model.onnx")
            assert threshold == pytest.approx(original.get_threshold(category), rel=0.25)
            paths = Path("parts", category).glob("test/*/*.png")
            canvases = np.stack([to_rgb(decode_image(path), metadata.value_range, (64, 64)) for path in paths])
            scores, verdicts = session.run(["score", f"is_defect/{category}"], {"image": canvases})
            assert verdicts.tolist() == (scores > threshold).tolist()
