"""Prediction from a run or an export. Only loading a run imports torch."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distill.inference.exports import Backend, open_backend
from distill.inference.inputs import AnyImage, CapturedImage, capture_image, require_iterable_of_images
from distill.inference.metadata import ModelMetadata
from distill.inference.prediction import InputFault, Prediction
from distill.runs import Run
from shards.dataset import hash_file
from shards.errors import UserError
from shards.geometry import choose_batch_size
from shards.images import check_value_range, to_rgb
from shards.parallel import MAX_WORKERS, get_cpu_count

MODEL_ID_LENGTH = 8


class NonFiniteScoreError(UserError):
    """The model has diverged."""


def require_finite(scores: np.ndarray, maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Raise `UserError` for a score that is not finite. NaN exceeds no threshold, so its verdict would be good."""
    if not np.isfinite(scores).all():
        raise NonFiniteScoreError("The model's scores are not finite. Train it again with a lower optim.lr.")
    return scores, maps


@dataclass(frozen=True)
class PreparedImage:
    canvas: np.ndarray
    size: tuple[int, int]  # the original height and width
    category: str | None
    warnings: tuple[str, ...]
    input_faults: tuple[InputFault, ...]


class Detector:
    """Combines preprocessing, the input checks, the model, map normalization and the thresholds."""

    def __init__(self, metadata: ModelMetadata, backend: Backend, batch_size: int | None = None) -> None:
        self.metadata, self.backend = metadata, backend
        self.batch_size = batch_size or choose_batch_size(metadata.geometry)

    @property
    def threshold(self) -> float:
        """Raises `UserError` for a pooled model, which has a threshold for each category."""
        return self.metadata.calibration.get_threshold()

    @property
    def model_id(self) -> str:
        """Identifies the weights. A run and its exports share it, and `distill calibrate` does not change it."""
        return self.metadata.model_id

    @property
    def calibration_id(self) -> str:
        return self.metadata.calibration.id

    def predict(self, image: AnyImage, category: str | None = None) -> Prediction:
        """Score a path, encoded bytes, an open file, a PIL image, or an RGB or grayscale array or tensor.

        A pooled model needs `category`, unless a directory in the image's path names it.
        Raises `UserError` for an unusable image.
        """
        (prediction,) = self._score([self._prepare(capture_image(image), category)])
        return prediction

    def predict_many(
        self, sources: Iterable[AnyImage], category: str | None = None
    ) -> Iterator[Prediction | UserError]:
        """Yield a `Prediction` for each image in order, or a `UserError` for an unusable one.

        Each image is copied before the next is requested, so `sources` may reuse one buffer.
        """
        require_iterable_of_images(sources)
        if category is not None:
            self.metadata.calibration.get_threshold(category)  # an unknown category fails once, not for each image
        return self._iterate_predictions(sources, category)

    def choose_category(self, path: str | None, requested: str | None = None) -> str | None:
        """Return the category whose threshold applies to the image at `path`, or None if the model is not pooled."""
        calibration = self.metadata.calibration
        if not calibration.by_category:
            return None
        if requested is not None:
            calibration.get_threshold(requested)
            return requested
        matches = self._find_categories(path)
        if len(matches) == 1:
            return matches[0]
        cause = f"its path names several ({', '.join(matches)})" if matches else "no directory in its path names one"
        raise UserError(
            f"{path or 'image'}: the model has a threshold for each category ({', '.join(calibration.by_category)}), "
            f"and {cause}. Give --category NAME, or category=NAME in Python."
        )

    def _find_categories(self, path: str | None) -> list[str]:
        directory_names = Path(os.path.normpath(path or "")).parent.parts
        return [category for category in self.metadata.calibration.by_category if category in directory_names]

    def _iterate_predictions(
        self, sources: Iterable[AnyImage], category: str | None
    ) -> Iterator[Prediction | UserError]:
        def try_capture(image: AnyImage) -> CapturedImage | UserError:
            try:
                # A generator may overwrite a file too. The files of a list are read in parallel.
                return capture_image(image, read_path=not isinstance(sources, list | tuple))
            except UserError as error:
                return error

        def try_prepare(image: CapturedImage | UserError) -> PreparedImage | UserError:
            try:
                return image if isinstance(image, UserError) else self._prepare(image, category)
            except UserError as error:
                return error

        worker_count = min(get_cpu_count(), MAX_WORKERS)
        buffer_size = max(self.batch_size, 2 * worker_count)  # the next batch is decoded while this one is scored
        with ThreadPoolExecutor(worker_count) as executor:
            prepared = executor.map(try_prepare, map(try_capture, sources), buffersize=buffer_size)
            for batch in itertools.batched(prepared, self.batch_size, strict=False):
                usable = [item for item in batch if isinstance(item, PreparedImage)]
                predictions = iter(self._score(usable) if usable else [])
                for item in batch:
                    yield item if isinstance(item, UserError) else next(predictions)

    def _prepare(self, image: CapturedImage, requested_category: str | None) -> PreparedImage:
        category = self.choose_category(image.path, requested_category)
        pixels, value_range = image.decode(), self.metadata.value_range
        if image.is_rescaled and value_range.black_level:
            raise UserError(
                f"{image.name}: floats from 0 to 1 are ambiguous, because the model reads the 16-bit values "
                f"{value_range.black_level} to {value_range.white_level}. Pass the camera's uint16 values."
            )
        try:
            check_value_range(pixels, value_range)
            canvas = to_rgb(pixels, value_range, self.metadata.geometry.canvas)
        except UserError as error:
            raise UserError(f"{image.name}: {error}") from None
        size = pixels.shape[0], pixels.shape[1]
        faults = self.metadata.find_input_faults(canvas, category)
        warnings = list(faults.values())
        if warning := self.metadata.get_aspect_ratio_warning(size, category):
            warnings.append(warning)
        if (path_categories := self._find_categories(image.path)) and category not in path_categories:
            warnings.append(f"its path names the category {path_categories[0]}, but it was scored as {category}.")
        named_warnings = tuple(f"{image.name}: {warning}" for warning in warnings)
        return PreparedImage(canvas, size, category, named_warnings, tuple(faults))

    def _score(self, batch: Sequence[PreparedImage]) -> list[Prediction]:
        canvases = np.stack([self.metadata.geometry.fill_ignored(image.canvas) for image in batch])
        scores, maps = require_finite(*self.backend(canvases))
        return [
            Prediction(
                score=float(score),
                threshold=self.metadata.calibration.get_threshold(image.category),
                size=image.size,
                canvas_map=canvas_map,
                geometry=self.metadata.geometry,
                warnings=image.warnings,
                category=image.category,
                input_faults=image.input_faults,
                canvas=image.canvas,
            )
            for image, score, canvas_map in zip(batch, scores, maps)
        ]


def open_export(path: Path) -> Detector:
    metadata, backend = open_backend(path)
    if not metadata.model_id:  # formats 1 and 2
        metadata = metadata.model_copy(update={"model_id": hash_file(path)[:MODEL_ID_LENGTH]})
    return Detector(metadata, backend)


def load(path: str | os.PathLike[str]) -> Detector:
    """Open a run directory, its `model.safetensors`, or an ONNX or OpenVINO export."""
    path = Path(path)
    if path.is_file() and path.suffix != ".safetensors":
        return open_export(path)
    model_file = path if path.is_file() else Run(path).require_model()

    from distill.inference.serialization import SavedModel

    saved = SavedModel.load(model_file)
    return Detector(saved.metadata, saved.scorer.score, saved.scorer.batch_size)
