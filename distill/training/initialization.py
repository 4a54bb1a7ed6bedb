"""`train --init`: a run that starts from the weights of another."""

from dataclasses import replace
from pathlib import Path

import torch

from distill.config import Config
from distill.inference.serialization import SavedModel
from distill.models import Model, get_model_class
from distill.runs import Run
from distill.settings import describe_differences
from shards.dataset import ShardDataset
from shards.errors import UserError


def find_model_file(init: str) -> Path:
    """Return the model file of `init`, which is a run directory or that file."""
    path = Path(init).expanduser()
    return path if path.is_file() else Run(path).require_model()


def load_initial_model(config: Config, run: Run | None) -> SavedModel | None:
    """Return the model that `config.init` names, from the copy in `run` if it has one. A finished run needs none."""
    if config.init is None or (run and run.is_finished):
        return None
    has_copy = run is not None and run.initial_model_file.is_file()
    path = run.initial_model_file if run and has_copy else find_model_file(config.init)
    return SavedModel.load(path, torch.device("cpu"))


def store_initial_model(run: Run, config: Config, initial: SavedModel) -> None:
    """Copy the initial model into the locked `run`, so that it resumes without the original."""
    assert config.init
    record = {"source": config.init, "model_id": initial.metadata.model_id}
    if (stored_id := run.state.get("init", record)["model_id"]) != record["model_id"]:
        raise UserError(
            f"{run.directory}: was started from the model {stored_id}, but {config.init} now holds "
            f"{record['model_id']}. Restore that model, or choose a new --out."
        )
    run.update_state(init=record)
    if not run.initial_model_file.is_file():
        initial.save(run.initial_model_file)


def copy_weights(initial: SavedModel, model: Model, config: Config) -> None:
    """Give `model` the teacher and the students of `initial`. Raise `UserError` if it is another network."""
    stored, prefix = initial.config, f"--init {config.init}: "
    if not get_model_class(stored.arch).requires_gradient_steps:
        raise UserError(f"{prefix}its model, {stored.arch}, takes no gradient steps. Extend it with `distill update`.")
    if stored.arch != config.arch:
        raise UserError(f"{prefix}has the arch {stored.arch}, not {config.arch}. Give --arch {stored.arch}.")
    backbone_keys = tuple(f"model.{name}" for name in model.list_backbone_options())
    old, new = stored.get_network_settings(), config.get_network_settings()
    changes = describe_differences(old, new)
    if backbone_changes := [change for change in changes if change.startswith(backbone_keys)]:
        raise UserError(
            f"{prefix}supplies the pretrained networks, which cannot change: {'; '.join(backbone_changes)}."
        )
    try:
        model.load_state_dict(initial.scorer.model.state_dict())
    except RuntimeError:
        raise UserError(f"{prefix}its weights have other shapes. These keys differ: {'; '.join(changes)}.") from None


def exclude_trained_images(dataset: ShardDataset, initial: SavedModel, config: Config) -> list[str]:
    """Take the parts that `initial` trained on out of the validation and test splits. Return the lines to print."""
    digests = set(initial.trained_on)
    parts = {record.part for record in dataset.records if record.digest in digests}
    held_out_splits = ("test",) if dataset.validates_on_training_images else ("val", "test")
    records, moved_count, removed = [], 0, []
    for record in dataset.records:
        is_seen = record.digest in digests or (record.is_good and record.part in parts)
        if not is_seen or record.split not in held_out_splits:
            records.append(record)
        elif record.split == "val" and record.is_good:
            records.append(replace(record, split="train"))
            moved_count += 1
        else:
            removed.append(record)
    validated_categories = {record.category for record in records if record.split == "val" and record.is_good}
    if any(r.category not in validated_categories for r in dataset.get_split("val") if r.is_good):
        raise UserError(
            f"--init {config.init}: was trained on every good validation image of a category in {config.data.source}, "
            "so none can set the threshold. Add new good images, or raise data.val_fraction."
        )
    dataset.records = records
    dataset.leaks = [leak for leak in dataset.leaks if leak[0].digest not in digests]
    dataset.inherited_digests = digests | {record.digest for record in removed}
    dataset.skipped += [f"{record.name}: the run of --init was trained on this part." for record in removed]
    lines = [f"Starting from the weights of {config.init}."]
    if initial.metadata.geometry.ignore_mask and not config.data.ignore:
        lines.append("That run ignored a region, and this one does not. To keep it, give its ignore.png as --ignore.")
    if moved_count or removed:
        lines.append(
            f"That run was trained on the parts in {moved_count + len(removed)} held-out images: {moved_count} move "
            f"from validation to training, and {len(removed)} are left out."
        )
    return lines
