import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from distill import Run, UserError, load
from distill.deployment.export import export_run
from distill.inference.metadata import METADATA_KEY
from distill.inference.onnx_runtime import open_session
from distill.inference.openvino_runtime import import_openvino
from distill.inference.serialization import SavedModel
from shards.synthetic import write_demo_dataset
from tests.distill.deployment.export_support import (
    TELEMETRY_CHECK,
    assert_no_private_text,
    assert_raw_frames_agree,
    assert_scores_agree,
    reuse_graphs,
)
from tests.permissions import drop_root_privileges
from tests.support import get_error_message, run_cli, run_process


@pytest.fixture(scope="module", autouse=True)
def shared_graphs():
    with reuse_graphs({}):
        yield


@pytest.fixture
def run_directory(trained_run):
    return Path(shutil.copytree(trained_run.directory, "run"))


@pytest.fixture(scope="module")
def export_file(trained_run, tmp_path_factory):
    directory = shutil.copytree(trained_run.directory, tmp_path_factory.mktemp("exported") / "run")
    assert run_cli("export", directory, "--format", "onnx") == 0
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def openvino_file(export_file):
    assert run_cli("export", export_file.parent, "--format", "openvino") == 0
    return export_file.with_suffix(".xml")


@pytest.fixture
def test_images(dataset_directory):
    return sorted(dataset_directory.glob("test/*/*.png"))


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_export_agrees_with_pytorch_and_is_not_overwritten(export_file, test_images, capsys):
    assert_scores_agree(export_file.parent, export_file, test_images)
    assert_raw_frames_agree(export_file.parent, export_file, test_images[::4])
    assert_no_private_text(export_file)
    assert "--force" in get_error_message(capsys, "export", export_file.parent)


def test_openvino_export_agrees_with_pytorch(openvino_file, test_images):
    assert_scores_agree(openvino_file.parent, openvino_file, test_images)
    assert_raw_frames_agree(openvino_file.parent, openvino_file, test_images[::4])
    assert_no_private_text(openvino_file)


def test_program_that_resizes_to_the_first_input_keeps_working(export_file, test_images):
    session, metadata = open_session(export_file)
    first_input = session.get_inputs()[0]
    _, height, width, _ = first_input.shape
    assert (height, width) == metadata.geometry.canvas
    image = Image.open(test_images[0]).resize((150, 120))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    (expected,) = session.run(["score"], {"image": np.asarray(image)[None]})
    for name in ("image", first_input.name):
        assert session.run(["score"], {name: pixels[None]}) == [expected]


def test_exports_state_their_ids_and_precision(trained_run, export_file, openvino_file):
    metadata = load(trained_run.directory).metadata
    expected = {"model_id": metadata.model_id, "calibration_id": metadata.calibration.id}
    assert all(expected.values())
    assert open_session(export_file)[0].get_modelmeta().custom_metadata_map.items() >= expected.items()
    model = import_openvino().Core().read_model(openvino_file)
    assert {key: model.get_rt_info(key).astype(str) for key in expected} == expected
    convolutions = [operation for operation in model.get_ops() if operation.get_type_name() == "Convolution"]
    assert convolutions and all("DisablePrecisionConversion_0" in each.get_rt_info() for each in convolutions)


def test_exports_predict_without_torch_or_telemetry(export_file, openvino_file, test_images, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    Path("home").mkdir()
    code = "import distill\nfor path in sys.argv[2:]: distill.load(path).predict(sys.argv[1])\n"
    code += "sys.exit('torch' in sys.modules)"
    run_process(sys.executable, "-c", TELEMETRY_CHECK + code, test_images[0], export_file, openvino_file)
    assert list_names(Path("home")) == []


def test_out_writes_a_fixed_size_export_without_the_data(run_directory, test_images, capsys):
    saved = SavedModel.load(run_directory / "model.safetensors")
    saved.metadata.config["data"]["source"] = "deleted"
    saved.save(run_directory / "model.safetensors")
    names = list_names(run_directory)
    assert run_cli("export", run_directory, "--out", "line/3.onnx", "--fixed-size") == 0
    assert "deleted: the run's data is no longer there" in capsys.readouterr().out
    assert list_names(run_directory) == names and list_names(Path("line")) == ["3.onnx"]
    (image_input,) = open_session(Path("line/3.onnx"))[0].get_inputs()
    assert (image_input.name, image_input.type, image_input.shape) == ("image", "tensor(uint8)", ["batch", 96, 96, 3])
    assert_scores_agree(run_directory, "line/3.onnx", test_images[::4])
    assert "no longer there" in get_error_message(capsys, "export", run_directory, "--int8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "model.safetensors", "--force"], "end in .onnx for onnx or .xml for openvino"),
        (["--out", "a.onnx", "--format", "openvino"], "end in .xml for openvino"),
        (["--out", "line/model.xml"], "line/model.bin: already exists"),
        (["--out", "line", "--format", "openvino"], "line/model.bin: already exists"),
    ],
)
def test_out_replaces_no_other_file(trained_run, capsys, flags, message):
    Path("line").mkdir()
    Path("line/model.bin").touch()
    assert message in get_error_message(capsys, "export", trained_run.directory, *flags)
    assert list_names(Path()) == ["line"] and list_names(Path("line")) == ["model.bin"]


@pytest.mark.parametrize("damage", ["weight", "graph", "truncation", "no weights"])
def test_damaged_openvino_export_is_refused(openvino_file, damage):
    graph, weights = openvino_file.read_bytes(), bytearray(openvino_file.with_suffix(".bin").read_bytes())
    if damage == "weight":
        weights[len(weights) // 2] ^= 1
    elif damage == "graph":
        graph = graph.replace(b'type="Greater"', b'type="Less"')
    elif damage == "truncation":
        graph = graph[: len(graph) // 2]
    Path("copy.xml").write_bytes(graph)
    if damage != "no weights":
        Path("copy.bin").write_bytes(weights)
    with pytest.raises(UserError, match="copy.bin: is missing" if damage == "no weights" else "copy.xml: damaged"):
        load("copy.xml")


@pytest.mark.parametrize("damage", ["weight", "threshold", "truncation", "no checksum"])
def test_damaged_export_is_refused(export_file, damage):
    content = bytearray(export_file.read_bytes())
    if damage == "weight":
        content[len(content) // 2] ^= 1
    elif damage == "threshold":
        content[content.index(b'"threshold":') + len('"threshold":') + 3] ^= 1
    elif damage == "truncation":
        del content[len(content) // 2 :]
    else:
        model = onnx.load(export_file)
        del model.metadata_props[-1]
        content = model.SerializeToString()
    Path("copy.onnx").write_bytes(content)
    with pytest.raises(UserError, match="copy.onnx: damaged"):
        load("copy.onnx")


def test_format_1_export_needs_no_checksum(export_file, dataset_directory):
    model, detector = onnx.load(export_file), load(export_file)
    metadata = detector.metadata.model_dump(include={"geometry", "white_level", "calibration", "config"})
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata | {"format": 1})})
    onnx.save(model, "old.onnx")
    image = dataset_directory / "test/good/000.png"
    assert load("old.onnx").predict(image).score == detector.predict(image).score


@pytest.mark.usefixtures("export_file")  # traces the graph of the unchanged model
def test_export_that_differs_from_pytorch_is_not_written(run_directory, capsys):
    saved = SavedModel.load(run_directory / "model.safetensors")
    saved.scorer.std *= 1.05
    saved.save(run_directory / "model.safetensors")
    names = list_names(run_directory)
    assert "differs from PyTorch" in get_error_message(capsys, "export", run_directory)
    assert list_names(run_directory) == names


def test_export_of_a_read_only_run_names_the_cause(run_directory):
    run_directory.chmod(0o555)
    with drop_root_privileges(), pytest.raises(UserError, match="run: is read-only.*Give --out"):
        export_run(Run(run_directory))
    run_directory.chmod(0o755)


def test_int8_export_refuses_data_that_did_not_set_the_threshold(run_directory, dataset_directory, capsys):
    source = Path(shutil.copytree(dataset_directory, "washer"))
    (source / "train/good/000.png").unlink()
    message = get_error_message(capsys, "export", run_directory, "--int8", "--data", source)
    assert "not the data that set the threshold" in message


def test_int8_export_is_calibrated_on_the_current_calibration_files(run_directory, export_file, capsys):
    write_demo_dataset(Path("camera"), train=20, test=0, side=96, seed=1)
    assert run_cli("calibrate", run_directory, "camera/train/good", "--false-alarm-rate", 0.2) == 0
    assert run_cli("export", run_directory, "--int8") == 0
    assert "image AUROC:" in capsys.readouterr().out
    path = run_directory / "model.int8.onnx"
    original, quantized = load(run_directory), load(path)
    assert path.stat().st_size < export_file.stat().st_size / 3
    assert quantized.threshold != original.threshold
    assert quantized.metadata.calibration.id == original.metadata.calibration.id
    files = sorted(Path("camera/train/good").iterdir())
    for detector in (original, quantized):
        assert sum(prediction.verdict == "defect" for prediction in detector.predict_many(files)) == 3
    assert_no_private_text(path, "camera")
