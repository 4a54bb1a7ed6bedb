"""Creation of a run directory, and the checks that an existing one continues the same training."""

import uuid
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np

from distill import distributed
from distill.config import Config, get_unused_keys, read_stored_config
from distill.models import Model
from distill.models.weights import list_weight_sources
from distill.runs import Run
from distill.settings import describe_differences, dump_yaml
from shards.dataset import ShardDataset
from shards.errors import UserError
from shards.files import atomic_write, create_numbered_directory, lock_directory, require_empty_directory, write_text
from shards.geometry import Geometry
from shards.ignore_mask import read_ignore_mask
from shards.images import write_png


def check_config(run: Run, config: Config) -> None:
    """Raise `UserError` unless the run's directory is empty or holds a run of `config`."""
    if not run.exists:
        return require_empty_directory(run.directory)
    if "updated_from" in run.state:
        raise UserError(f"{run.directory}: holds a model from `distill update`. Choose a new --out.")
    has_checksums = "weights" in run.state
    if not run.config_file.exists():
        return
    stored = read_stored_config(run.config_file).model_copy(update={"format": config.format})
    if stored.arch != config.arch:
        raise UserError(
            f"{run.directory}: holds a run with another config: arch (was {stored.arch}, now {config.arch}). "
            f"Continue it with --arch {stored.arch}, or choose a new --out."
        )
    old, new = (each.get_immutable_settings() for each in (stored, config))
    for key in get_unused_keys(stored) & get_unused_keys(config) & new.keys():
        old[key] = new[key]
    if has_checksums:  # they identify a weights file wherever it is
        old, new = ({key: value for key, value in each.items() if not key.endswith("_weights")} for each in (old, new))
    if stored.data.ignore and config.data.ignore:  # `load_ignore_mask` compares the pixels
        old["data.ignore"] = new["data.ignore"]
    if changes := describe_differences(old, new):
        raise UserError(f"{run.directory}: holds a run with another config: {'; '.join(changes)}. Choose a new --out.")


def load_ignore_mask(config: Config, run: Run | None) -> np.ndarray | None:
    """Return the mask of `data.ignore`. If that file is gone, `run` resumes with its own copy."""
    if config.data.ignore is None:
        return None
    path = Path(config.data.ignore)
    if run is None or not run.ignore_mask_file.is_file():
        return read_ignore_mask(path)
    mask = read_ignore_mask(run.ignore_mask_file)
    is_moved = not path.exists() and read_stored_config(run.config_file).data.ignore == config.data.ignore
    if not is_moved and not np.array_equal(mask, read_ignore_mask(path)):
        raise UserError(
            f"{run.directory}: holds a run with another mask than {path}. "
            f"Give --ignore {run.ignore_mask_file}, or choose a new --out."
        )
    return mask


def store_ignore_mask(run: Run, mask: np.ndarray) -> None:
    with atomic_write(run.ignore_mask_file) as temporary:
        write_png(temporary, mask)


def open_locked_run(
    directory: Path | None, config: Config, model: Model, dataset: ShardDataset, geometry: Geometry, stack: ExitStack
) -> Run:
    """Create or continue the run in `directory`, which stays locked until `stack` exits."""
    run = Run(directory or create_numbered_directory(Path("runs"), config.arch))
    stack.enter_context(lock_directory(run.directory))
    check_config(run, config)  # again, because another process may have written before the lock
    weights = {name: asdict(source) for name, source in list_weight_sources(model).items()}
    if not run.exists:
        run.update_state(
            data_hash=dataset.hash,
            category="+".join(sorted(dataset.categories)),
            wandb_id=uuid.uuid4().hex[:12],
            tiles=geometry.tiles,
            weights=weights,
        )
    _check_inputs(run, dataset.hash, weights)
    if not run.is_finished:
        write_text(run.config_file, dump_yaml(config.model_dump(mode="json")))
        run.update_state(error=None, processes=distributed.get_world_size())
    return run


def _check_inputs(run: Run, data_hash: str, weights: dict[str, dict[str, str | None]]) -> None:
    state = run.state
    if state["data_hash"] != data_hash:
        raise UserError(
            f"{run.directory}: holds a run on other data (hash {state['data_hash']}, now {data_hash}). "
            "Choose a new --out."
        )
    stored_weights = state.get("weights", weights)
    for name in stored_weights | weights:
        old, new = (each.get(name, {}).get("sha256") or "random" for each in (stored_weights, weights))
        if old != new:
            raise UserError(
                f"{run.directory}: was started with other pretrained weights for its {name} "
                f"(SHA-256 {old[:12]}, now {new[:12]}). Give the original weights file, or choose a new --out."
            )
