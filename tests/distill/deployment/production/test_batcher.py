"""Cases of `serve` that need a model of their own, without a process."""

from pathlib import Path

import numpy as np
import pytest

from distill import UserError
from distill.deployment.production.batcher import Batcher
from distill.deployment.production.log import open_log
from distill.deployment.production.reloader import ModelReloader
from shards.images import decode_image, encode_png
from tests.distill.deployment.production.support import save_with_calibration
from tests.support import read_csv, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def image(dataset_directory):
    return (dataset_directory / "test/good/000.png").read_bytes()


def create_batcher(model_file, category=None):
    return Batcher(ModelReloader(Path(model_file), category), open_log(Path(), "csv"))


def score_as_one_batch(batcher, requests):
    futures = [batcher.submit(content, "", category) for content, category in requests]
    with batcher.run_threads():
        return futures


@pytest.mark.parametrize("default_category, expected_default", [(None, "error"), ("nut", "defect")])
def test_one_batch_mixes_the_categories_of_a_pooled_model(trained_run, image, default_category, expected_default):
    save_with_calibration(trained_run.model_file, "pooled.safetensors", {"nut": -1e6, "bolt": 1e6})
    batcher = create_batcher("pooled.safetensors", default_category)
    futures = score_as_one_batch(batcher, [(image, category) for category in ("nut", "bolt", "screw", "nut", None)])
    responses = [future.result() for future in futures]
    assert [response["verdict"] for response in responses] == ["defect", "good", "error", "defect", expected_default]
    assert (responses[1]["threshold"], responses[1]["category"]) == (1e6, "bolt")
    assert "has none for 'screw'" in responses[2]["error"]


def test_model_that_would_reject_current_requests_is_not_used(trained_run):
    Path("model.safetensors").symlink_to(trained_run.model_file)
    reloader = ModelReloader(Path("model.safetensors"), None)
    original_detector = reloader.detector
    save_with_calibration(trained_run.model_file, "model.safetensors", {"nut": 1, "bolt": 2})
    wait_until(lambda: reloader.poll() or reloader.error)
    assert reloader.detector is original_detector and "threshold for each category" in reloader.error


def test_failure_on_one_image_does_not_fail_its_batch(trained_run, image):
    batcher = create_batcher(trained_run.model_file)
    detector, backend = batcher.reloader.detector, batcher.reloader.detector.backend

    def fail_on_black_image(canvases):
        if not all(canvas.any() for canvas in canvases):
            raise MemoryError("test")
        return backend(canvases)

    detector.backend = fail_on_black_image
    black_image = encode_png(np.zeros((96, 96), np.uint8))
    first, second, third = score_as_one_batch(batcher, [(image, None), (black_image, None), (image, None)])
    assert first.result()["verdict"] == third.result()["verdict"] == "good"
    assert isinstance(second.exception(), UserError) and len(read_csv("predictions.csv")) == 2


def test_drift_is_in_the_response_the_log_and_the_metrics(trained_run, image, capsys):
    save_with_calibration(
        trained_run.model_file,
        "model.safetensors",
        threshold=1e6,
        reference_scores=[float(-n) for n in range(100, 130)],
    )
    batcher = create_batcher("model.safetensors")
    requests = []
    for offset in range(20):
        pixels = decode_image(image).copy()
        pixels[40:46, 14 + offset : 20 + offset] = 0
        requests.append((encode_png(pixels), None))
    responses = [future.result() for future in score_as_one_batch(batcher, requests + requests[:1])]
    assert [len(response["warnings"]) for response in responses] == [0] * 19 + [1, 1]
    (warning,) = responses[-1]["warnings"]
    assert warning.startswith("drift: ") and read_csv("predictions.csv")[-1]["warnings"] == warning
    assert batcher.metrics.registry.get_sample_value("distill_drift", {"category": ""}) == 1
    assert capsys.readouterr().err == f"{warning}\n"
