import csv
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from distill.inference.metadata import ModelMetadata
from distill.inference.prediction import Prediction
from distill.inference.threshold import Calibration
from distill.reports import prediction_report
from distill.reports.prediction_report import PredictionReport
from shards.geometry import Geometry
from shards.sources.manifest import read_manifest
from tests.browser import download_corrections, get_card, list_card_names, open_page
from tests.support import make_noise_image, read_csv, run_cli, save_image

METADATA = ModelMetadata(
    geometry=Geometry((16, 16)),
    white_level=255,
    calibration=Calibration.fit([1, 2, 5], 0.25),
    config={"data": {"source": None}},
)


def add_row(report, path, score, warnings="", sha256="0", time="2031-03-04T12:00:00+00:00", **options):
    """Add a row as `predict` does, and return it as a CSV log reads it."""
    canvas, anomaly_map = make_noise_image(0, (16, 16, 3)), np.eye(16, dtype=np.float32) * (score or 0)
    prediction = score and Prediction(score, 5.0, (32, 32), anomaly_map, METADATA.geometry, canvas=canvas)
    row = {"path": path, "score": score, "verdict": prediction.verdict if prediction else "error", "warnings": warnings}
    row |= {"time": time, "sha256": sha256, "threshold": 5.0, "model_id": "m1", "calibration_id": "c1"}
    report.add(row, prediction, **options)
    return {key: "" if value is None else str(value) for key, value in row.items()}


def test_a_restarted_report_shows_warnings_and_marks_only_unchanged_files(monkeypatch):
    directory = Path("out").absolute()
    directory.mkdir()
    files = ["=1+1.png", "dark.png", "drift.png", "reused.png", "removed.png", "back\\slash.png", "\udcff.png"]
    for file in files:
        Path(file).touch()
    report = PredictionReport(directory, METADATA)
    rows = [
        add_row(report, "=1+1.png", 9.0),
        add_row(report, "dark.png", 7.0, "exposure: too dark. blur: <b>too</b> soft."),
        add_row(report, "drift.png", 2.0, "drift: the last 100 passed parts score higher."),
        add_row(report, "reused.png", 6.0, sha256="1"),
        add_row(report, "reused.png", 1.0, sha256="2"),
        *(add_row(report, file, 3.0) for file in files[4:]),
        add_row(report, "line.mp4#3", 3.0, is_video_frame=True),
        add_row(report, "broken.png", None, "not an image.", time="2031-03-06T12:00:00+00:00"),
    ]
    rows[0]["path"] = "./=1+1.png"
    Path("removed.png").unlink()
    monkeypatch.chdir(directory)

    with open_page(PredictionReport(directory, METADATA, rows, Path("gasket.onnx")).write()) as page:
        assert page.title() == "gasket: inspection report, 2031-03-04 to 2031-03-06"
        assert "rejected 3 of 10" in page.inner_text(".lead") and "1 could not be scored" in page.inner_text(".lead")
        assert "exposure 1, blur 1." in page.inner_text("#input-warnings")
        assert "drift.png" in page.inner_text("#drift-warnings")
        assert page.locator("#cards .thumbnail").count() == 9
        assert "<b>too</b>" in get_card(page, "dark.png").inner_text()
        assert "it is a video frame" in get_card(page, "line.mp4#3").inner_text()
        assert "changed or removed" in get_card(page, "removed.png").inner_text()

        width = page.locator("#timeline").bounding_box()["width"]
        page.click("#timeline", position={"x": 48 + (width - 60) / 18, "y": 10})  # the first and highest score
        assert list_card_names(page, "#viewer") == ["=1+1.png"]
        page.keyboard.press("Escape")
        page.select_option("#filter-warning_types", "drift")
        assert list_card_names(page) == ["drift.png"]
        page.select_option("#filter-warning_types", "all")
        for outcome in ("rejected", "passed"):
            page.click(f"#outcomes [value={outcome}]")
            page.click("#mark-all")
        with download_corrections(page).open(newline="") as file:
            corrections = list(csv.reader(file))
    labels = {"=1+1.png": "good", "dark.png": "good", "drift.png": "bad", "reused.png": "bad"}
    assert corrections == [["path", "label"], *([str(directory.parent / name), labels[name]] for name in labels)]


@pytest.mark.slow
def test_a_long_log_keeps_its_rejects_in_bounded_memory_and_disk(monkeypatch):
    monkeypatch.setattr(prediction_report, "MAX_PREVIEW_COUNT", 40)
    report, allocated_bytes = PredictionReport(Path(), METADATA), []
    tracemalloc.start()
    try:
        for index in range(300):
            add_row(report, f"{index}.png", 9.0 if index == 0 else 1.0)
            if index in (100, 299):
                allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert allocated_bytes[1] - allocated_bytes[0] < 50_000  # 200 more entries would take 250,000
    assert len(list(Path(".previews").iterdir())) == 40
    with open_page(report.write()) as page:
        assert "rejected 1 of 300" in page.inner_text(".lead")
        page.select_option("#sort", "oldest")
        names = list_card_names(page)
        page.click("#next-page")
        assert names + list_card_names(page) == [f"{index}.png" for index in (0, *range(261, 300))]


@pytest.mark.parametrize(("time_fraction", "is_rewritten"), [(1, True), (1e-9, False)])
def test_refresh_limits_its_share_of_the_time(monkeypatch, time_fraction, is_rewritten):
    monkeypatch.setattr(prediction_report, "MAX_REFRESH_TIME_FRACTION", time_fraction)
    report = PredictionReport(Path(), METADATA)
    report.refresh()
    assert "No image has been scored" in report.path.read_text()
    report.path.unlink()
    report.refresh()
    assert not report.path.exists()
    add_row(report, "0.png", 1.0)
    report.refresh()
    assert report.path.exists() == is_rewritten


def test_predict_writes_a_report_whose_corrections_resolve_from_another_directory(trained_run, dataset_directory):
    shutil.copytree(dataset_directory / "test/stain", "frames")
    save_image("frames/black.png", np.zeros((96, 96, 3), np.uint8))
    assert run_cli("predict", trained_run.directory, "frames", "--out", "out") == 0
    rows = read_csv("out/predictions.csv")
    assert not Path("out/.previews").exists()
    with open_page("out/report.html") as page:
        assert page.title().startswith("washer: inspection report, ")
        assert "blank 1" in page.inner_text("#input-warnings")
        page.select_option("#sort", "oldest")
        assert list_card_names(page) == [row["path"] for row in rows]
        assert page.locator("#cards .heat-map").count() == len(rows) == 5
        get_card(page, "frames/black.png").locator("input").check()
        (sample,) = read_manifest(download_corrections(page)).samples
    assert sample.image.samefile("frames/black.png") and sample.label == "good"
