"""The cost of `predict`'s report, in the command and in Chromium.

python -m benchmarks.report DIRECTORY_OF_IMAGES [--count 10000]

The images are repeated up to `count`, with generated scores and maps, so that only the report is measured.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import cv2
import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from distill.inference.metadata import ModelMetadata
from distill.inference.prediction import Prediction
from distill.inference.threshold import Calibration
from distill.reports.prediction_report import PredictionReport
from shards.geometry import Geometry
from shards.images import ValueRange, decode_image, to_rgb, walk_images

GEOMETRY = Geometry((392, 392))
DISTINCT_IMAGE_COUNT = 40
THRESHOLD = 4.0


def create_prediction(file: Path, rng: np.random.Generator) -> Prediction:
    pixels = decode_image(file)
    anomaly_map = cv2.resize(rng.normal(size=(28, 28)).astype(np.float32), GEOMETRY.canvas)
    canvas = to_rgb(pixels, ValueRange(), GEOMETRY.canvas)
    score = float(anomaly_map.max() + rng.exponential(0.7))
    return Prediction(score, THRESHOLD, pixels.shape[:2], anomaly_map, GEOMETRY, canvas=canvas)


def write_report(files: list[Path], count: int, directory: Path) -> Path:
    rng = np.random.default_rng(0)
    examples = [(file, create_prediction(file, rng)) for file in files]
    calibration, config = Calibration.fit([THRESHOLD], 0.5), {"data": {"source": None}}
    metadata = ModelMetadata(geometry=GEOMETRY, white_level=255, calibration=calibration, config=config)
    report, started_at = PredictionReport(directory, metadata), time.process_time()
    for index, (file, prediction) in enumerate(itertools.islice(itertools.cycle(examples), count), 1):
        row = {"path": str(file), "score": prediction.score, "verdict": prediction.verdict, "threshold": THRESHOLD}
        row |= {
            "time": datetime.now(UTC).isoformat(),
            "warnings": "",
            "sha256": "",
            "model_id": "",
            "calibration_id": "",
        }
        report.add(row, prediction)
        if index % max(1, count // 4) == 0:
            print(f"{index:,} images: {psutil.Process().memory_info().rss / 1e6:.0f} MB resident")
    added_at = time.process_time()
    path = report.write()
    add_seconds, write_seconds = (added_at - started_at) / count, time.process_time() - added_at
    print(f"CPU time: {1000 * add_seconds:.1f} ms an image, {write_seconds:.1f} s to write")
    print(f"Page: {path.stat().st_size / 1e6:.1f} MB; {psutil.Process().memory_info().rss / 1e6:.0f} MB resident")
    return path


def measure_page(path: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, started_at = browser.new_page(offline=True), time.perf_counter()
        page.goto(path.as_uri(), timeout=0)
        page.wait_for_selector("body[data-ready]")
        load_seconds = time.perf_counter() - started_at
        processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
        renderer = max((each for each in processes if each["type"] == "renderer"), key=lambda each: each["cpuTime"])
        resident_bytes = psutil.Process(renderer["id"]).memory_info().rss
        print(f"Load: {load_seconds:.1f} s")
        print(f"Tab: {renderer['cpuTime']:.1f} s of CPU, {resident_bytes / 1e6:.0f} MB resident")
        for order in ("name", "highest score"):
            started_at = time.perf_counter()
            page.select_option("#sort", order)
            print(f"Sort by {order}: {time.perf_counter() - started_at:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=10_000)
    arguments = parser.parse_args()
    files = list(itertools.islice(walk_images(arguments.images), DISTINCT_IMAGE_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        measure_page(write_report(files, arguments.count, Path(directory)))


if __name__ == "__main__":
    main()
