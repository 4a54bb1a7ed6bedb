import io
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from distill import Detector, Prediction, UserError, load
from distill.inference.metadata import ModelMetadata
from distill.inference.threshold import Calibration
from shards.geometry import Geometry
from shards.images import decode_image, encode_png
from tests.support import save_image


def make_calibration(threshold, **fields):
    return Calibration(threshold=threshold, requested_rate=0.05, supported_rate=0.05, images=19, **fields)


POOLED_CALIBRATION = make_calibration(100, by_category={"nut": make_calibration(10), "bolt": make_calibration(100)})


def score_brightness(canvases):
    maps = canvases.mean(3, dtype=np.float32)
    return maps.mean((1, 2)), maps


def make_detector(backend=score_brightness, batch_size=None, **fields):
    """Return a detector whose score is the mean pixel value."""
    defaults = {
        "geometry": Geometry((8, 8)),
        "white_level": 65535,
        "calibration": make_calibration(100),
        "config": {"image": {"tiles": None}},
    }
    return Detector(ModelMetadata(**defaults | fields), backend, batch_size)


def make_frame(value, shape=(8, 8)):
    return np.full((*shape, 3), value, np.uint8)


def test_every_input_type_gets_the_same_score_in_any_batch(trained_run, dataset_directory):
    detector, path = load(trained_run.directory), dataset_directory / "test/stain/001.png"
    array, encoded = decode_image(path), path.read_bytes()
    tensor = torch.tensor(array).permute(2, 0, 1)
    with path.open("rb") as file:
        images = [path, str(path), Image.open(path), array, tensor, tensor / 255]
        images += [encoded, bytearray(encoded), memoryview(encoded), io.BytesIO(encoded), file]
        _, *predictions = detector.predict_many([np.zeros((9, 9), np.uint8), *images])
        expected_score = detector.predict(file).score
    assert [prediction.score for prediction in predictions] == pytest.approx([expected_score] * len(images), abs=1e-4)
    assert detector.metadata.aspect_ratio_range == (1, 1)


@pytest.mark.parametrize(
    "image",
    [make_frame(9) * 1.0, np.zeros((1, 3, 8, 8), np.uint8), np.full((9, 9), np.nan), np.full((9, 9), 4000, np.uint16)]
    + [None, b"", [[1], [1, 2]], io.StringIO("text")],
    ids=["floats above 1", "batch", "NaN", "12-bit", "None", "no bytes", "ragged list", "text file"],
)
def test_unusable_image_raises_user_error(image):
    with pytest.raises(UserError):
        make_detector().predict(image)


def test_error_names_the_open_file():
    Path("notes.png").write_text("not an image")
    with Path("notes.png").open("rb") as file, pytest.raises(UserError, match="^notes.png: not a PNG"):
        make_detector().predict(file)


@pytest.mark.parametrize(
    "image",
    ["a.png", Path("a.png"), b"\x89PNG", io.BytesIO(), Image.new("L", (8, 8))]
    + [make_frame(0), make_frame(0)[..., 0], torch.zeros(3, 8, 8)],
    ids=lambda image: type(image).__name__,
)
def test_predict_many_refuses_one_image(image):
    with pytest.raises(UserError, match="iterable of images"):
        make_detector().predict_many(image)


@pytest.mark.parametrize("shape", [(5, 8, 8), (5, 8, 8, 3), (5, 3, 8, 8)])
def test_predict_many_accepts_a_stack_of_images(shape):
    assert [prediction.score for prediction in make_detector().predict_many(np.full(shape, 7, np.uint8))] == [7] * 5


def overwrite_array(buffer, frame):
    buffer[...] = frame


def overwrite_bytearray(buffer, frame):
    buffer[:] = encode_png(frame)


def overwrite_file(buffer, frame):
    buffer.seek(0)
    buffer.write(encode_png(frame))


@pytest.mark.parametrize(
    ("buffer", "overwrite"),
    [
        (make_frame(0), overwrite_array),
        (torch.zeros(8, 8, 3, dtype=torch.uint8), lambda buffer, frame: buffer.copy_(torch.from_numpy(frame))),
        (bytearray(), overwrite_bytearray),
        (Image.new("RGB", (8, 8)), lambda buffer, frame: buffer.paste(Image.fromarray(frame))),
        (io.BytesIO(), overwrite_file),
        (Path("frame.png"), save_image),
    ],
    ids=["array", "tensor", "bytearray", "PIL image", "file object", "path"],
)
def test_reused_buffer_is_scored_as_it_was_yielded(buffer, overwrite):
    def generate_frames():
        for value in range(40):
            overwrite(buffer, make_frame(value))
            yield buffer

    predictions = make_detector(batch_size=16).predict_many(generate_frames())
    assert [prediction.score for prediction in predictions] == list(range(40))


def test_next_batch_is_decoded_while_one_is_scored(monkeypatch):
    batch_sizes, last_image_decoded = [], threading.Event()

    def decode_and_signal(content):
        pixels = decode_image(content)
        if pixels.max() == 79:
            last_image_decoded.set()
        return pixels

    def wait_and_score(canvases):
        assert last_image_decoded.wait(timeout=30)
        batch_sizes.append(len(canvases))
        return score_brightness(canvases)

    monkeypatch.setattr("distill.inference.inputs.decode_image", decode_and_signal)
    list(make_detector(wait_and_score, batch_size=41).predict_many([encode_png(make_frame(n)) for n in range(80)]))
    assert batch_sizes == [41, 39]


@pytest.mark.parametrize(
    ("fields", "shape", "is_reported"),
    [
        ({"aspect_ratio_range": (1, 1)}, (100, 102), False),
        ({"aspect_ratio_range": (4 / 3, 4 / 3)}, (100, 150), True),
        ({"aspect_ratio_range": (4 / 3, 4 / 3)}, (40, 30), True),
        ({"aspect_ratio_range": (0.5, 3)}, (10, 28), False),
        ({"aspect_ratio_range": (0.5, 3)}, (10, 40), True),
        ({}, (90, 160), False),
        ({}, (10, 30), True),
        ({"geometry": Geometry((8, 8), tiles=(1, 4))}, (10, 30), False),
        ({"geometry": Geometry((8, 8), crop=0.875)}, (10, 30), False),
    ],
)
def test_other_aspect_ratio_is_reported_by_name(fields, shape, is_reported):
    warnings = make_detector(**fields).predict(save_image("part.png", make_frame(0, shape))).warnings
    expected_prefix = f"part.png: {shape[1]}x{shape[0]} pixels is an aspect ratio"
    assert [warning.startswith(expected_prefix) for warning in warnings] == [True] * is_reported


def test_pooled_model_compares_aspect_ratio_within_the_category():
    ranges = {"nut": (1, 1), "bolt": (3, 3)}
    detector = make_detector(
        calibration=POOLED_CALIBRATION, aspect_ratio_range=(1, 3), aspect_ratio_range_by_category=ranges
    )
    assert [len(detector.predict(make_frame(0, (10, 30)), category).warnings) for category in ranges] == [1, 0]


def test_pooled_model_applies_the_threshold_of_the_category():
    detector = make_detector(calibration=POOLED_CALIBRATION)
    paths = [save_image(f"line/{category}/day/part.png", make_frame(50)) for category in ("nut", "bolt")]
    nut, bolt = detector.predict_many(paths)
    assert (nut.threshold, nut.verdict, bolt.threshold, bolt.verdict) == (10, "defect", 100, "good")
    assert detector.predict(make_frame(50), "nut").verdict == "defect"
    overridden = detector.predict(paths[0], "bolt")
    assert overridden.verdict == "good" and "names the category nut" in overridden.warnings[0]
    with pytest.raises(UserError, match="washer"):
        detector.predict_many(paths, "washer")


@pytest.mark.parametrize("path", ["nuts/part.png", "nut.png", "nut/bolt/part.png", "nut/../part.png", None])
def test_pooled_model_does_not_guess_the_category(path):
    image = save_image(path, make_frame(50)) if path else make_frame(50)
    with pytest.raises(UserError, match="--category"):
        make_detector(calibration=POOLED_CALIBRATION).predict(image)


@given(st.integers(0, 999), st.integers(2, 80), st.integers(2, 80), st.floats(0.5, 6), st.sampled_from([1, 0.875]))
def test_only_a_defect_has_a_mask_and_boxes(seed, height, width, threshold, crop):
    canvas = np.random.default_rng(seed).normal(size=(32, 32)).astype(np.float32)
    prediction = Prediction(float(canvas.max()), threshold, (height, width), canvas, Geometry((32, 32), crop=crop))
    assert prediction.mask.any() == bool(prediction.boxes) == (prediction.verdict == "defect")
