"""The input checks on public datasets, and the drift monitor on simulated scores: `[faults] [drift] [speed]`.

No model is trained: the checks read only pixels, at the canvas size of the default model.
"""

import math
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import BOTTLE, DATA, MAGNETIC_TILE, METAL_PLATE, run_benchmarks
from distill import Prediction
from distill.inference.drift import RATE_PART_COUNT, DriftMonitor
from distill.inference.input_checks import Faults, InputReference
from distill.inference.input_statistics import InputStatistics, measure_input
from distill.inference.threshold import Calibration
from shards.geometry import Geometry, choose_tile_grid
from shards.images import FULL_RANGE, ValueRange, decode_image, to_rgb
from shards.samples import GOOD, Sample
from shards.sources.registry import list_source
from shards.synthetic import draw_washer

SUITE = [DATA / "suite" / name for name in ("screw", "capsule", "fryum", "solar")]
SOURCES = [*SUITE, MAGNETIC_TILE, BOTTLE, METAL_PLATE, DATA / "aitex"]
SIZE = (392, 392)
OTHER_PRODUCT_IMAGE_COUNT = 20  # at most, of each other dataset
DRIFT_TRIAL_COUNT = 500


def blur(pixels: np.ndarray, relative_sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), relative_sigma * min(pixels.shape[:2]))


# column: (the expected fault, the change)
CHANGES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "60% exposure": ("exposure", partial(cv2.convertScaleAbs, alpha=0.6)),
    "blur 0.5%": ("blur", partial(blur, relative_sigma=0.005)),
    "blur 1%": ("blur", partial(blur, relative_sigma=0.01)),
    "black": ("blank", np.zeros_like),
}


class Product:
    """The input checks of one dataset. As in training, a fifth of the training images is left for validation."""

    def __init__(self, source: Path) -> None:
        samples = list_source(source, None).samples
        good_samples = [sample for sample in samples if sample.label == GOOD]
        training_samples = [sample for sample in good_samples if sample.split == "train"] or good_samples[::2]
        self.test_samples = [sample for sample in samples if sample not in training_samples and sample.split != "val"]
        del training_samples[::5]
        aspect_ratios = [image.shape[1] / image.shape[0] for image in read_images(training_samples[::10])]
        self.geometry = Geometry(SIZE, choose_tile_grid((1, float(np.median(aspect_ratios))), SIZE, Geometry.overlap))
        statistics = list(map(self.measure, read_images(training_samples)))
        self.reference = InputReference.fit(statistics, [sample.group or sample.name for sample in training_samples])

    def measure(self, pixels: np.ndarray) -> InputStatistics:
        return measure_input(to_rgb(pixels, ValueRange(0, FULL_RANGE), self.geometry.canvas), self.geometry)

    def find_faults(self, pixels: np.ndarray) -> Faults:
        return self.reference.find_faults(self.measure(pixels))

    def list_good_samples(self) -> list[Sample]:
        samples = [sample for sample in self.test_samples if sample.label == GOOD]
        return samples[:: math.ceil(len(samples) / OTHER_PRODUCT_IMAGE_COUNT)]


def read_images(samples: Iterable[Sample]) -> Iterator[np.ndarray]:
    return (decode_image(sample.image) for sample in samples)


def format_rate(outcomes: Iterable[object]) -> str:
    flags = list(map(bool, outcomes))
    return f"{sum(flags)}/{len(flags)}"


def measure_faults(directory: Path) -> None:
    """Each cell has the good test images, then the defective ones."""
    products = {source.stem: Product(source) for source in SOURCES}
    good_images = {name: list(read_images(product.list_good_samples())) for name, product in products.items()}
    print("| set | unchanged, with a fault |", " | ".join(CHANGES), "| another product |")
    for name, product in products.items():
        outcomes = []
        for sample, pixels in zip(product.test_samples, read_images(product.test_samples)):
            named = [fault in product.find_faults(change(pixels)) for fault, change in CHANGES.values()]
            outcomes.append([sample.label == GOOD, bool(product.find_faults(pixels)), *named])
        is_good, *columns = np.array(outcomes).T
        cells = [f"{format_rate(column[is_good])}, {format_rate(column[~is_good])}" for column in columns]
        others = (pixels for other_name, images in good_images.items() if other_name != name for pixels in images)
        cells.append(format_rate("product" in product.find_faults(pixels) for pixels in others))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def has_drift_warning(reference_count: int, shift: float, part_count: int, seed: int) -> bool:
    """Draw a new reference, then `part_count` passed parts whose scores are `shift` standard deviations higher."""
    rng = np.random.default_rng([seed, reference_count])
    reference = np.sort(rng.normal(size=reference_count)).tolist()
    calibration = Calibration.fit(reference, 0.05, reference_scores=reference)
    monitor, scores = DriftMonitor(calibration), rng.normal(shift, size=100 * part_count)
    predictions = (
        Prediction(score, calibration.threshold, (1, 1), np.empty(0), Geometry((1, 1)))
        for score in scores[scores <= calibration.threshold][:part_count].tolist()
    )
    return any(map(monitor.update, predictions))


def measure_drift(directory: Path) -> None:
    shifts = (0.5, 1, 2)
    print(f"| reference parts | no shift, {RATE_PART_COUNT} parts |", *(f"{shift} sd, 100 parts |" for shift in shifts))
    for reference_count in (6, 20, 100, 400):
        cases = [(0, RATE_PART_COUNT, DRIFT_TRIAL_COUNT), *((shift, 100, DRIFT_TRIAL_COUNT // 5) for shift in shifts)]
        cells = [
            format_rate(has_drift_warning(reference_count, shift, part_count, seed) for seed in range(trial_count))
            for shift, part_count, trial_count in cases
        ]
        print(f"| {reference_count} |", " | ".join(cells), "|", flush=True)


def measure_speed(directory: Path) -> None:
    rng, geometry = np.random.default_rng(0), Geometry(SIZE)
    canvases = [draw_washer(rng, SIZE[0])[0] for _ in range(20)]
    reference = InputReference.fit([measure_input(canvas, geometry) for canvas in canvases])
    seconds = min(
        timeit.repeat(lambda: reference.find_faults(measure_input(canvases[0], geometry)), repeat=100, number=1)
    )
    print(f"Input checks of a canvas of {SIZE}: {1000 * seconds:.2f} ms")


if __name__ == "__main__":
    run_benchmarks(faults=measure_faults, drift=measure_drift, speed=measure_speed)
