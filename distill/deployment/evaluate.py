"""`distill eval`: scores a saved run on its own data or on other data."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from distill import distributed
from distill.config import DataConfig, TrainConfig
from distill.deployment.held_out import hold_out_images
from distill.deployment.rescore import override_score_keys, refit_scoring
from distill.evaluation.evaluator import score_split
from distill.evaluation.provenance import PROVENANCE_FILE, Provenance
from distill.evaluation.results import EvaluationResult
from distill.inference.metadata import ModelMetadata
from distill.inference.serialization import SavedModel
from distill.reports.run_report import write_run_report
from distill.runs import Run
from distill.settings import Settings
from distill.training.accelerator import create_accelerator
from shards.cache import open_dataset
from shards.dataset import ShardDataset, is_shard_dataset, require_one_category
from shards.errors import UserError
from shards.external import is_external_source
from shards.files import check_output_directory, open_output_directory, remove_path
from shards.images import FULL_RANGE
from shards.loader import ResizedImageDataset
from shards.samples import Listing
from shards.sources.registry import list_source
from shards.value_range import MAX_12_BIT_VALUE


class EvaluationData(NamedTuple):
    dataset: ShardDataset
    notes: list[str]  # on the images that are left out
    source_files: dict[str, Path]  # by record name; empty for shards and generated parts


def evaluate_run(
    run: Run, source: str | None, category: str | None, output_directory: Path | None, overrides: Settings | None = None
) -> tuple[dict[str, Any], Path]:
    """Return the metrics, and the directory that the result files were written to.

    With `overrides` of `score` keys, the changed model is stored in that directory. The run stays as it is.
    """
    check_output_directory(output_directory, "eval")
    if (run.directory / PROVENANCE_FILE).is_file():
        raise UserError(f"{run.directory}: holds the results of `distill eval`. Give its run, with the same --set.")
    saved = SavedModel.load(run.require_model(), create_accelerator(TrainConfig(precision="fp32")).device)
    config = override_score_keys(saved.config, overrides or {})
    dataset, notes, source_files = open_evaluation_data(run, saved, source, category)
    notes += _describe_aspect_ratios(dataset, saved.metadata)
    val = None
    if overrides:
        is_own_data = dataset.hash == run.state["data_hash"] and category in (None, config.data.category)
        own_dataset = dataset if is_own_data else _open_own_data(run, saved)
        saved, own_val, note = refit_scoring(saved, config, own_dataset)
        val = own_val if is_own_data else None
        notes.append(note)
    val = val or score_split(saved.scorer, load_split(saved.metadata, dataset, "val"))
    test = score_split(saved.scorer, load_split(saved.metadata, dataset, "test"))
    result = EvaluationResult(saved, dataset, val, test, notes, source_files=source_files)

    def write_results() -> Path:
        with open_output_directory(output_directory, "eval", run.directory) as directory:
            if overrides:
                saved.save(Run(directory).model_file)
            else:  # an interrupted `eval --set` may have left one
                remove_path(Run(directory).model_file)
            Provenance(
                run=run.directory.resolve().relative_to(directory.resolve(), walk_up=True),
                config=saved.metadata.config,
                source=source and DataConfig(source=source).source,
                category=category,
                categories=sorted(dataset.categories),
            ).write(directory)
            write_run_report(result, directory, run)
        return directory

    directory = distributed.run_on_rank_zero(write_results)
    return result.metrics, directory


def open_evaluation_data(run: Run, saved: SavedModel, source: str | None, category: str | None) -> EvaluationData:
    """Open the data that `distill eval` scores."""
    dataset, listing = _open_dataset(run, saved, source, category)
    _check_categories(dataset, saved.metadata)
    is_new_directory = dataset.layout == "folders" and dataset.hash != run.state["data_hash"]
    notes = hold_out_images(run, saved, dataset, test_all_new=is_new_directory)
    if not dataset.get_split("val") and not dataset.get_split("test"):
        raise UserError(" ".join([f"{source}: has no validation or test image that is new to the model.", *notes]))
    return EvaluationData(dataset, notes, {sample.name: sample.image for sample in listing.samples} if listing else {})


def open_run_data(run: Run, saved: SavedModel, source: str | None = None) -> ShardDataset:
    """Open the run's data, or `source`, without any training or calibration image in its test split."""
    dataset, _ = _open_dataset(run, saved, source, None)
    for note in hold_out_images(run, saved, dataset, test_all_new=False):
        print(note)
    return dataset


def _open_own_data(run: Run, saved: SavedModel) -> ShardDataset:
    try:
        return open_evaluation_data(run, saved, None, None).dataset
    except UserError as error:
        raise UserError(f"--set needs the validation images of the run's own data. {error}") from None


def load_split(metadata: ModelMetadata, dataset: ShardDataset, split: str) -> ResizedImageDataset:
    return ResizedImageDataset(dataset, split, metadata.geometry, metadata.value_range)


def _open_dataset(
    run: Run, saved: SavedModel, source: str | None, category: str | None
) -> tuple[ShardDataset, Listing | None]:
    """Open the run's own data, which must be unchanged, or `source` with the run's split options."""
    config, metadata, expected_hash = saved.config, saved.metadata, run.state["data_hash"]
    settings = config.data.model_dump() | {"category": category or config.data.category}
    if source:
        if is_shard_dataset(Path(source)) or is_external_source(source):  # it is split already
            settings = {"category": settings["category"]}
        settings |= {"source": source, "layout": None}
    data = DataConfig(**settings)
    if not (source or data.is_demo or is_external_source(data.source) or Path(data.source).exists()):
        raise UserError(f"{data.source}: the run's data is no longer there. Give its location with --data.")

    listing, categories = _list_source(data)
    # The source has one category that is not the model's, such as the unnamed one of good/ and bad/.
    is_foreign = source and len(categories) == 1 and categories.isdisjoint(metadata.calibration.by_category)
    is_single_category = is_foreign and category in metadata.calibration.by_category
    if is_single_category or (source and not category and categories == {""}):
        data = data.model_copy(update={"category": None})
    require_one_category(categories, data.category, Path(data.source))  # before packing
    dataset = open_dataset(data.source, data.pack_options, expected_hash, listing)
    require_one_category(dataset.categories, data.category, Path(data.source))
    if category and is_single_category:
        dataset.categories = {category}
        dataset.records = [replace(record, category=category) for record in dataset.records]
    if dataset.hash != expected_hash and not (source or category):
        raise UserError(f"{config.data.source}: has changed since training. To use it as it is, give it as --data.")
    if dataset.value_range.white_level <= MAX_12_BIT_VALUE and metadata.white_level == FULL_RANGE:
        raise UserError(
            f"{source}: the white_level of its 16-bit images is {dataset.value_range.white_level}, "
            f"but the model was trained with white_level {metadata.white_level}."
        )
    return dataset, listing


def _list_source(data: DataConfig) -> tuple[Listing | None, set[str]]:
    """Return the listing of an unpacked local source, and the categories of any local source."""
    path = Path(data.source)
    if data.is_demo or not path.exists() or is_external_source(data.source):
        return None, set()
    if is_shard_dataset(path):
        return None, ShardDataset(path).categories
    listing = list_source(path, data.layout)
    return listing, {sample.category for sample in listing.samples}


def _check_categories(dataset: ShardDataset, metadata: ModelMetadata) -> None:
    for category in sorted(dataset.categories):
        try:
            metadata.calibration.select_category(category)
        except UserError as error:
            raise UserError(f"{error} Give --category NAME.") from None


def _describe_aspect_ratios(dataset: ShardDataset, metadata: ModelMetadata) -> list[str]:
    warnings = [
        f"{record.name}: {warning}"
        for record in dataset.get_split("test")
        if (warning := metadata.get_aspect_ratio_warning((record.height, record.width), record.category))
    ]
    return [f"{len(warnings)} test images have another aspect ratio. The first is {warnings[0]}"] if warnings else []
