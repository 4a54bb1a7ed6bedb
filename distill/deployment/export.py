"""`distill export`: writes an ONNX or OpenVINO model after checking it against PyTorch."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distill.deployment.evaluate import load_split, open_run_data
from distill.deployment.export_checks import (
    INT8_TOLERANCE,
    SCORE_TOLERANCE,
    HoldoutScorer,
    check_on_generated_images,
    check_on_split,
)
from distill.deployment.export_formats import FORMATS, ExportFormat
from distill.deployment.matrix_quantization import Feed
from distill.deployment.onnx_graph import build_graph
from distill.deployment.quantization import quantize_graph
from distill.deployment.refit import refit_calibration, require_calibration_images
from distill.inference.detector import Detector, open_export
from distill.inference.metadata import ModelMetadata
from distill.inference.serialization import SavedModel
from distill.inference.threshold import Calibration
from distill.reports.tables import METRIC_TITLES, format_number
from distill.runs import Run
from shards.dataset import ShardDataset
from shards.errors import UserError
from shards.files import atomic_write, lock_directory, open_scratch_directory
from shards.loader import ResizedImageDataset

QUANTIZATION_IMAGE_COUNT = 32
GENERATED_IMAGE_COUNT = 4


def export_run(
    run: Run,
    int8: bool = False,
    source: str | None = None,
    force: bool = False,
    format_name: str | None = None,
    output_path: Path | None = None,
    resize: bool = True,
) -> list[str]:
    """Write the run's export, and return the lines to print. Without `resize`, it takes only the canvas size."""
    model_file = run.require_model()
    export_format, path = choose_output(output_path or run.directory, format_name, int8)
    with _open_output(run, export_format.list_files(path), force) as scratch_directory:
        saved = SavedModel.load(model_file)
        metadata, supports_holdout = saved.metadata, saved.scorer.model.supports_holdout
        validation_images, lines = _load_validation_images(run, saved, source, int8)

        graph = build_graph(saved.scorer, int8)
        reference = HoldoutScorer.from_scorer(saved.scorer)
        exported = HoldoutScorer(export_format.create_runner(graph), supports_holdout)
        lines.append(_check_float_graph(reference, exported, metadata, validation_images))
        if int8:
            assert validation_images
            feeds = _read_quantization_feeds(metadata, validation_images.dataset, supports_holdout)
            graph = quantize_graph(graph, feeds, scratch_directory)
            exported = HoldoutScorer(export_format.create_runner(graph), supports_holdout)
            metadata = _calibrate_quantized_graph(exported, metadata, validation_images)
            lines += _compare_metrics(reference, exported, saved.metadata, metadata, validation_images.dataset)

        export_format.save(graph, metadata, scratch_directory / path.name, resize)
        saved_backend = open_export(scratch_directory / path.name).backend
        tolerance = INT8_TOLERANCE if int8 else SCORE_TOLERANCE
        check_on_generated_images(exported.score_new_images, saved_backend, metadata, 1, tolerance)
    files = export_format.list_files(path)
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return [*lines, metadata.calibration.describe(), f"Wrote {' and '.join(map(str, files))} ({megabytes:.1f} MB)."]


def choose_output(path: Path, format_name: str | None, int8: bool) -> tuple[ExportFormat, Path]:
    """Return the format, and the file to write. `path` is that file, or a directory: it exists or has no suffix."""
    if path.is_dir() or not path.suffix:
        export_format = FORMATS[format_name or "onnx"]
        return export_format, path / f"model{'.int8' if int8 else ''}{export_format.suffixes[0]}"
    candidates = {format_name: FORMATS[format_name]} if format_name else FORMATS
    for export_format in candidates.values():
        if path.suffix == export_format.suffixes[0]:
            return export_format, path
    suffixes = " or ".join(f"{each.suffixes[0]} for {name}" for name, each in candidates.items())
    raise UserError(f"--out {path}: must be a directory, or end in {suffixes}.")


@contextmanager
def _open_output(run: Run, files: list[Path], force: bool) -> Iterator[Path]:
    """Yield a directory to write `files` in. If the block succeeds, they replace `files`, the first one last."""
    directory = files[0].parent
    with ExitStack() as stack:
        if directory.resolve() == run.directory.resolve():
            if not os.access(directory, os.W_OK, effective_ids=True):
                raise UserError(f"{directory}: is read-only, so {files[0].name} cannot be written there. Give --out.")
            stack.enter_context(lock_directory(directory))  # `calibrate` moves the exports of its old threshold
        for file in files:
            if file.is_dir():
                raise UserError(f"{file}: is a directory. Choose another path with --out.")
            if file.exists() and not force:
                raise UserError(f"{file}: already exists. Add --force to replace it.")
        temporaries = [stack.enter_context(atomic_write(file)) for file in files]
        scratch_directory = stack.enter_context(open_scratch_directory(temporaries[0]))
        try:
            yield scratch_directory
        except OSError as error:
            if error.filename is None or Path(error.filename).is_relative_to(scratch_directory):
                raise OSError(error.errno, error.strerror or str(error), str(files[0])) from error
            raise
        for file, temporary in zip(files, temporaries):
            (scratch_directory / file.name).replace(temporary)


def _load_validation_images(
    run: Run, saved: SavedModel, source: str | None, int8: bool
) -> tuple[ResizedImageDataset | None, list[str]]:
    """Return the images, or None and a line to print if a float export has to do without the run's data."""
    try:
        dataset = open_run_data(run, saved, source)
    except UserError as error:
        if source or int8:
            raise
        return None, [str(error)]
    if int8:
        _require_calibration_images(saved.metadata.calibration, dataset, run, source)
    if not dataset.get_split("val"):
        raise UserError(f"{source}: has no validation image to check the export on.")
    return load_split(saved.metadata, dataset, "val"), []


def _require_calibration_images(calibration: Calibration, dataset: ShardDataset, run: Run, source: str | None) -> None:
    """Fail before the graph is built, which is slow, if the images that set a threshold are unavailable."""
    # Other data that has the same images is not enough: a part's group id depends on the hash.
    if dataset.hash != run.state["data_hash"] and not all(each.files for _, each in calibration.list_calibrations()):
        raise UserError(f"{source}: is not the data that set the threshold. Run `distill calibrate` on it first.")
    require_calibration_images(calibration, dataset)


def _check_float_graph(
    reference: HoldoutScorer, exported: HoldoutScorer, metadata: ModelMetadata, images: ResizedImageDataset | None
) -> str:
    if images:
        return check_on_split(reference, exported, images, metadata.calibration)
    backends = reference.score_new_images, exported.score_new_images
    error = check_on_generated_images(*backends, metadata, GENERATED_IMAGE_COUNT)
    return (
        f"Without that data, the graph was checked on {GENERATED_IMAGE_COUNT} generated images. "
        f"It matches PyTorch within {error:.1e} of each score."
    )


def _read_quantization_feeds(metadata: ModelMetadata, dataset: ShardDataset, supports_holdout: bool) -> list[Feed]:
    images = load_split(metadata, dataset, "train")
    if not images:
        raise UserError("The data has no training image to measure the ranges of INT8 on.")
    feeds = []
    for index in range(0, len(images), math.ceil(len(images) / QUANTIZATION_IMAGE_COUNT)):
        group_ids = {"group_ids": images.get_group_ids([index])} if supports_holdout else {}
        feeds.append({"image": images.read_images([index]), **group_ids})
    return feeds


def _calibrate_quantized_graph(
    quantized: HoldoutScorer, metadata: ModelMetadata, validation_images: ResizedImageDataset
) -> ModelMetadata:
    detector = Detector(metadata, quantized.score_new_images)
    calibration = refit_calibration(detector, metadata.calibration, validation_images, None, quantized.score_split)
    calibration = calibration.model_copy(update={"repeats": metadata.calibration.id})
    return metadata.model_copy(update={"calibration": calibration})


def _compare_metrics(
    reference: HoldoutScorer,
    quantized: HoldoutScorer,
    reference_metadata: ModelMetadata,
    quantized_metadata: ModelMetadata,
    dataset: ShardDataset,
) -> list[str]:
    split = "test" if dataset.get_split("test") else "val"
    images = load_split(reference_metadata, dataset, split)
    before = reference.score_split(images).compute_metrics(reference_metadata.calibration)
    after = quantized.score_split(images).compute_metrics(quantized_metadata.calibration)
    changes = [
        f"  {title}: {format_number(before[key])} -> {format_number(after[key])}"
        for key, title in METRIC_TITLES.items()
    ]
    return [f"Float -> INT8 on the {split} split:", *changes]
