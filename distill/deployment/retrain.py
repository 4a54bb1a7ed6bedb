"""The decisions of launch/retrain.sh: the threshold of a new run, and whether `latest` moves to it."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

from distill.config import make_config
from distill.data import open_data
from distill.deployment.calibrate import replace_calibration
from distill.deployment.evaluate import load_split
from distill.deployment.refit import apply_origin, refit_calibration
from distill.evaluation.evaluator import Validator, score_split
from distill.evaluation.objective import measure_objective
from distill.inference.detector import Detector
from distill.inference.serialization import SavedModel, read_metadata
from distill.runs import Run
from shards.dataset import ShardDataset
from shards.errors import UserError
from shards.files import atomic_write, lock_directory

LATEST = "latest"
COMPARED_WITH = "compared_with"  # the key in run.json that names the target of `latest` at the time of the decision
OBJECTIVE_TOLERANCE = 1e-6  # for rounding


def get_latest_run(runs_directory: Path) -> Run | None:
    link = runs_directory / LATEST
    if link.exists() and not link.is_symlink():
        raise UserError(f"{link}: must be a symbolic link to a run. Move it away.")
    return Run(link.resolve()) if link.exists() else None


def get_inherited_rate(run: Run) -> float | None:
    """Return the false-alarm rate to train `run` with: its own if it resumes, otherwise that of `latest`."""
    if run.config_file.is_file():
        return make_config(file=run.config_file).score.false_alarm_rate
    if (latest := get_latest_run(run.directory.parent)) is None:
        return None
    metadata = read_metadata(latest.require_model())
    calibration = metadata.calibration
    # `promote_run` applies the rates of single categories.
    return metadata.config["score"]["false_alarm_rate"] if calibration.by_category else calibration.requested_rate


def promote_run(run: Run, inherit_rates: bool) -> list[str]:
    """Point `latest` at the finished `run`, unless its model is worse. Return the lines to print."""
    name, latest = run.directory.name, get_latest_run(run.directory.parent)
    model_file = run.require_model()
    if latest is None:
        _move_link(run)
        return [f"{LATEST} now points to {name}, because there is no earlier model."]
    latest_name = latest.directory.name
    if latest.directory == run.directory.resolve():
        return [f"{LATEST} stays at {name}, which was trained on this data."]
    if run.state.get(COMPARED_WITH) == latest_name:
        return [f"{LATEST} stays at {latest_name}, because {name} has been compared with it before."]

    with lock_directory(run.directory):
        new_model, old_model = SavedModel.load(model_file), SavedModel.load(latest.require_model())
        dataset = _open_data(run, new_model)
        lines, obstacle = [], None
        if inherit_rates:
            try:
                lines = _inherit_thresholds(run, new_model, old_model, dataset)
            except UserError as error:
                raise UserError(f"{error} {LATEST} stays at {latest_name}.") from None
            obstacle = _describe_threshold_obstacle(new_model, old_model)
        if obstacle:
            is_no_worse, reason = False, obstacle
        else:
            is_no_worse, reason = compare_models(new_model, old_model, dataset, latest.state["data_hash"])
        if is_no_worse:
            _move_link(run)
        run.update_state(**{COMPARED_WITH: latest_name})
    decision = f"now points to {name}" if is_no_worse else f"stays at {latest_name} and does not move to {name}"
    return [*lines, f"{LATEST} {decision}, because {reason}."]


def compare_models(
    new_model: SavedModel, old_model: SavedModel, dataset: ShardDataset, old_data_hash: str | None = None
) -> tuple[bool, str]:
    """Return whether `new_model`, trained on `dataset`, is no worse on images that neither has seen, and the reason."""
    calibrations = new_model.metadata.calibration.list_calibrations()
    excluded_names = {image.name for _, calibration in calibrations for image in calibration.excluded}
    seen_digests: set[str] = set()
    for model, data_hash in ((new_model, dataset.hash), (old_model, old_data_hash)):
        # A model can hold out a part only under its id in the data that the model was trained on.
        if not (model.scorer.model.supports_holdout and data_hash == dataset.hash):
            seen_digests.update(model.trained_on)
    seen_parts = {record.part for record in dataset.records if record.digest in seen_digests}
    # A gain on a category that the old model lacks must not hide a loss on the others.
    common_categories = {record.category for record in dataset.records if record.digest in old_model.trained_on}
    records_by_name = {
        record.name: replace(record, split="val")
        for record in dataset.records
        if record.split != "test"
        and record.part not in seen_parts
        and record.name not in excluded_names
        and (record.category in common_categories or not common_categories)
    }
    dataset = copy.copy(dataset)
    dataset.records = list(records_by_name.values())
    if not any(record.is_good for record in dataset.records):
        return False, "no good validation image shows a part that is new to both models, so they cannot be compared"

    new_objective, old_objective = (_compute_objective(model, dataset) for model in (new_model, old_model))
    is_no_worse = new_objective >= old_objective - OBJECTIVE_TOLERANCE
    defects = "synthetic" if all(record.is_good for record in dataset.records) else "real"
    return is_no_worse, (
        f"the new model is {'no worse' if is_no_worse else 'worse'}: its objective is {new_objective:.4f} against "
        f"{old_objective:.4f}, on the same {len(dataset.records)} validation images with {defects} defects"
    )


def _compute_objective(model: SavedModel, dataset: ShardDataset) -> float:
    """Return the mean objective of the categories that have good and defective images."""
    validator = Validator(model.scorer, load_split(model.metadata, dataset, "val"))
    return measure_objective(validator, validator.score_real_images())["objective"]


def _inherit_thresholds(run: Run, new_model: SavedModel, old_model: SavedModel, dataset: ShardDataset) -> list[str]:
    """Give `new_model`, and its `run`, the false-alarm rates, miss rates and manual thresholds of `old_model`."""
    old_calibrations = dict(old_model.metadata.calibration.list_calibrations())
    rates = {name: each.requested_rate for name, each in old_calibrations.items()}
    metadata, scorer = new_model.metadata, new_model.scorer
    detector, calibration = Detector(metadata, scorer.score, scorer.batch_size), metadata.calibration
    if any(rates.get(name) not in (None, each.requested_rate) for name, each in calibration.list_calibrations()):
        validation_images = load_split(metadata, dataset, "val")
        calibration = refit_calibration(detector, calibration, validation_images, rates, partial(score_split, scorer))
    updates = {
        name: apply_origin(each, old_calibrations.get(name, each), detector, name)
        for name, each in calibration.list_calibrations()
    }
    calibration = calibration.replace_thresholds(updates)
    if calibration.id == metadata.calibration.id:
        return []
    replace_calibration(run, new_model, calibration)
    new_model.metadata = metadata.model_copy(update={"calibration": calibration})
    return [f"{run.directory.name} keeps the rates or manual thresholds of {LATEST}.", calibration.describe()]


def _describe_threshold_obstacle(new_model: SavedModel, old_model: SavedModel) -> str | None:
    """Return the cause if an inherited threshold does not give `new_model` the false-alarm rate of `old_model`."""
    old_calibrations = dict(old_model.metadata.calibration.list_calibrations())
    for category, new in new_model.metadata.calibration.list_calibrations():
        if (old := old_calibrations.get(category)) is None:
            continue
        if new.has_too_few_parts and not old.has_too_few_parts:
            return (
                f"the false-alarm rate of {new.requested_rate:.1%} needs {new.min_part_count} good "
                f"validation parts, and the new run has {new.part_count}"
            )
        is_comparable = old.origin != "false_alarm_rate" and old.stated_rate and new.stated_rate
        if is_comparable and new.rate_interval[0] > old.rate_interval[1]:
            return (
                f"the inherited threshold raises the false-alarm rate from {old.stated_rate:.1%} to "
                f"{new.stated_rate:.1%}"
            )
    return None


def _open_data(run: Run, model: SavedModel) -> ShardDataset:
    dataset = open_data(model.config, run.state["data_hash"])
    if dataset.hash != run.state["data_hash"]:
        raise UserError(f"{model.config.data.source}: has changed since {run.directory} was trained. {LATEST} stays.")
    return dataset


def _move_link(run: Run) -> None:
    with atomic_write(run.directory.parent / LATEST) as link:
        link.symlink_to(run.directory.name)
