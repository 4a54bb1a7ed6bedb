"""Time from file to verdict beside anomalib, peak memory (`memory`), and false alarms (`alarms`).

`latency` times the same network in both frameworks. `patchcore`, `dinomaly-small` and `dinomaly-base` time the
default model beside that peer.
"""

import os
import subprocess
import time
from collections import defaultdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import (
    BOTTLE,
    DATA,
    DISTILL,
    format_spread,
    link_all,
    measure_process,
    run_benchmarks,
)
from distill import Detector, Run, load, make_config, train
from distill.deployment.export import export_run
from distill.inference.threshold import Calibration
from shards.files import write_csv

ROUND_COUNT, SPLIT_COUNT, CALIBRATION_IMAGE_COUNT = 5, 20, 42
DEFAULT_MODEL_IMAGE_COUNT, TIMED_FILE_COUNT = 24, 4
SCREW = DATA / "suite/screw"
EXPORTS = ["model.onnx", "model.int8.onnx", "model.xml", "model.int8.xml"]
PEER_EXPORTS = ["onnx", "openvino", "openvino-int8"]
PEER_NAMES = ["patchcore", "dinomaly-small", "dinomaly-base"]
PAUSE_SECONDS = 0.3  # lets the threads of the previous runtime stop spinning
BASE_SETTINGS = {"arch": "rd", "preset": "small", "data.source": str(BOTTLE), "wandb.mode": "off"}


def train_and_export(directory: Path, settings: dict[str, object]) -> Run:
    run = train(make_config(BASE_SETTINGS | settings), directory / "run", quiet=True)
    print(*export_run(run), sep="\n")
    return run


def score_images(detector: Detector, files: list[Path]) -> np.ndarray:
    return np.array([detector.predict(file).score for file in files])


def measure_latency(directory: Path) -> None:
    """Compare the same network in both frameworks."""
    run = train(make_config(BASE_SETTINGS | {"image.size": 256, "train.steps": 100}), directory / "run", quiet=True)
    files = sorted(BOTTLE.glob("test/*/*.png"))[::3]
    compare_exports(run, files, "rd", ["pytorch", *PEER_EXPORTS])


def measure_default_model(peer_name: str, directory: Path) -> None:
    """Compare the default model with the peer's. A few images fill its bank, so they give its full cost."""
    link_all(sorted(SCREW.glob("train/good/*"))[:DEFAULT_MODEL_IMAGE_COUNT], directory / "screw/train/good")
    files = sorted(SCREW.glob("test/bad/*"))[:TIMED_FILE_COUNT]
    link_all(files[:1], directory / "screw/test/bad")
    config = make_config({"data.source": str(directory / "screw"), "wandb.mode": "off"})
    compare_exports(train(config, directory / "run", quiet=True), files, peer_name, PEER_EXPORTS)


def compare_exports(run: Run, files: list[Path], peer_name: str, peer_runtimes: list[str]) -> None:
    detectors = {run.model_file.name: load(run.directory)}
    for name in EXPORTS:
        export_run(run, int8="int8" in name, output_path=run.directory / name)
        detectors[name] = load(run.directory / name)
    script = Path(__file__).with_name("peer_export.py").absolute()
    command = [os.environ["PEER_PYTHON"], "-P", str(script), peer_name, str(files[0]), *peer_runtimes]
    pipe, latencies = subprocess.PIPE, defaultdict(list)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=run.directory.parent) as peer:
        assert peer.stdin and peer.stdout and "ready\n" in peer.stdout  # skips the log of NNCF
        for _ in range(1 + ROUND_COUNT):  # alternating, so that a slow period affects all runtimes alike
            for name in peer_runtimes:
                time.sleep(PAUSE_SECONDS)
                print(name, *files, sep="\t", file=peer.stdin, flush=True)
                latencies[f"anomalib {peer_name}, {name}"].append(float(peer.stdout.readline()))
            for name, detector in detectors.items():
                time.sleep(PAUSE_SECONDS)
                started_at = time.perf_counter()
                verdicts = [detector.predict(file).verdict for file in files]
                latencies[name].append((time.perf_counter() - started_at) / len(verdicts))
    print_speedups({name: seconds[1:] for name, seconds in latencies.items()})  # the first round is the warm-up


def print_speedups(latencies: dict[str, list[float]]) -> None:
    baseline_name = min((name for name in latencies if "anomalib" in name), key=lambda name: median(latencies[name]))
    print(f"From file to verdict, and speed against the peer's fastest ({baseline_name}):")
    for name, seconds in latencies.items():
        speedups = [baseline / value for baseline, value in zip(latencies[baseline_name], seconds)]
        print(f"{name}: {format_spread([1000 * value for value in seconds])} ms, {format_spread(speedups, 2)} x")


def measure_memory(directory: Path) -> None:
    run = train_and_export(directory, {"image.size": 64, "train.steps": 20})
    files = sorted(BOTTLE.glob("*/good/*.png"))
    for image_count in (1000, 10_000):
        input_directory = link_all(islice(cycle(files), image_count), directory / f"images-{image_count}")
        # The small peak of an export varies by a tenth with the allocator, so it is measured three times.
        for model, round_count in ((run.model_file, 1), (run.directory / "model.onnx", 3)):
            command = [*DISTILL, "predict", model, input_directory, "--out"]
            output_directories = [directory / f"{model.name}-{image_count}-{index}" for index in range(round_count)]
            seconds, megabytes = zip(*(measure_process(*command, path) for path in output_directories))
            print(
                f"{model.name}, {image_count} images: {format_spread(seconds)} s, {format_spread(megabytes, 0)} MB",
                flush=True,
            )
    help_seconds = [measure_process(*DISTILL, "--help")[0] for _ in range(5)]
    print(f"distill --help: {format_spread(help_seconds, 2)} s")


def measure_false_alarms(directory: Path) -> None:
    """Train on a third of the good bottles, and split the others repeatedly into calibration and test images."""
    good_files = sorted(BOTTLE.glob("*/good/*.png"))
    defect_files = sorted(set(BOTTLE.glob("test/*/*.png")) - set(good_files))
    training_files = good_files[::3]
    manifest = directory / "third.csv"
    write_csv(manifest, ("image", "split", "label"), ((file, "train", "good") for file in training_files))
    config = make_config(BASE_SETTINGS | {"image.size": 128, "train.steps": 200, "data.source": str(manifest)})
    detector = load(train(config, directory / "run", quiet=True).directory)
    good_scores = score_images(detector, sorted(set(good_files) - set(training_files)))
    defect_scores = score_images(detector, defect_files)

    false_alarm_rates, miss_rates = [], []
    for seed in range(SPLIT_COUNT):
        shuffled_scores = np.random.default_rng(seed).permutation(good_scores)
        calibration_scores, test_scores = np.split(shuffled_scores, [CALIBRATION_IMAGE_COUNT])
        calibration = Calibration.fit(calibration_scores.tolist(), 0.05)
        false_alarm_rates.append(calibration.is_defect(test_scores).mean())
        miss_rates.append(1 - calibration.is_defect(defect_scores).mean())
    standard_error = np.std(false_alarm_rates, ddof=1) / SPLIT_COUNT**0.5
    print(
        f"{CALIBRATION_IMAGE_COUNT} of {len(good_scores)} images set the threshold: "
        f"predicted {calibration.supported_rate:.4f}, measured {np.mean(false_alarm_rates):.4f}, "
        f"standard error {standard_error:.4f}, miss rate {np.mean(miss_rates):.4f}"
    )


if __name__ == "__main__":
    comparisons = {name: partial(measure_default_model, name) for name in PEER_NAMES}
    run_benchmarks(latency=measure_latency, **comparisons, memory=measure_memory, alarms=measure_false_alarms)
