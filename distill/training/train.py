"""The training function behind `distill train`, `launch/train.py` and every sweep trial."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from distill import distributed
from distill.config import Config, build_model
from distill.data import choose_geometry, open_data
from distill.evaluation.evaluator import Validator
from distill.evaluation.objective import compute_objective
from distill.inference.scorer import Scorer
from distill.inference.serialization import SavedModel
from distill.models import Model
from distill.runs import Run, read_json_lines
from distill.signals import StoppedError, StopRequest
from distill.training.accelerator import check_batch_size, open_accelerator
from distill.training.description import describe_run, describe_unused_keys
from distill.training.finalize import finalize_run
from distill.training.initialization import (
    copy_weights,
    exclude_trained_images,
    load_initial_model,
    store_initial_model,
)
from distill.training.loggers import MetricsLogger
from distill.training.provenance import record_attempt
from distill.training.run_config import read_run_config
from distill.training.run_directory import check_config, load_ignore_mask, open_locked_run, store_ignore_mask
from distill.training.trainer import Callback, build_trainer
from shards.ignore_mask import apply_ignore_mask
from shards.loader import ResizedImageDataset
from shards.samples import SPLITS


def train(
    config: Config,
    out: str | os.PathLike[str] | None = None,
    *,
    quiet: bool = False,
    finish: bool = True,
    on_validation: Callable[[dict[str, Any]], None] | None = None,
    callbacks: Sequence[Callback] = (),
    data_hash: str | None = None,
    prepare_model: Callable[[Model], None] | None = None,
    requested_keys: Collection[str] = (),
) -> Run:
    """Train into the directory `out`, or continue the run that is there.

    `on_validation` gets the metrics at each fraction in `train.validate_at`. If `finish` is false, the run ends at its
    last checkpoint without scoring the test split, and a later call completes it. `callbacks` go to `Trainer.fit`.
    `data_hash` makes a new run split its source as the sweep with that hash did. `prepare_model` gets the model before
    it has an optimizer. Those of `requested_keys` that the model does not use get a note.
    """
    directory, stop = None if out is None else Path(out), StopRequest()
    with ExitStack() as stack:
        stack.enter_context(stop.handle_signals("SIGUSR1"))
        accelerator = stack.enter_context(open_accelerator(config.train))
        stored_config = distributed.run_on_rank_zero(lambda: read_run_config(directory))
        if stored_config and stored_config.format < config.format:
            config = config.with_format_1_defaults()
        stored_state = distributed.run_on_rank_zero(lambda: _read_stored_state(directory, config))
        stored_run = Run(directory) if directory and stored_state else None
        mask = distributed.run_on_rank_zero(lambda: load_ignore_mask(config, stored_run))
        initial = load_initial_model(config, stored_run)
        model = _create_model(config, initial, prepare_model)
        dataset = open_data(config, stored_state.get("data_hash", data_hash))
        notes = exclude_trained_images(dataset, initial, config) if initial else []
        geometry = choose_geometry(config, dataset, stored_state)
        if mask is not None:
            geometry = apply_ignore_mask(geometry, mask, dataset.get_split("train"), Path(str(config.data.ignore)))
        training_split = "val" if model.supports_holdout else "train"  # the trainer then loads the good images of both
        splits = {training_split, "val", "test" if finish else "val"}
        images = {split: ResizedImageDataset(dataset, split, geometry) for split in SPLITS if split in splits}

        run = distributed.run_on_rank_zero(lambda: open_locked_run(directory, config, model, dataset, geometry, stack))
        if distributed.run_on_rank_zero(lambda: run.is_finished):
            if not quiet and distributed.get_rank() == 0:
                print(f"{run.directory} is finished already, with this config and data.", flush=True)
            return run

        if mask is not None:
            distributed.run_on_rank_zero(partial(store_ignore_mask, run, mask))
        if initial:
            distributed.run_on_rank_zero(partial(store_initial_model, run, config, initial))
            del initial  # a second copy of the weights
        stack.enter_context(record_attempt(run, accelerator.device))
        logger = stack.enter_context(_open_logger(config, run, quiet))
        trainer = build_trainer(config, model, images[training_split], accelerator, logger, stop)
        validator = Validator(Scorer(model, geometry, config).to(accelerator.device), images["val"])
        logger.print_message(
            describe_run(trainer, accelerator, [*notes, *describe_unused_keys(config, requested_keys)])
        )

        def validate(step: int) -> None:
            progress = step / trainer.step_count if trainer.step_count else 1.0
            row = {"step": step, "progress": progress, **compute_objective(validator, config.format)}
            logger.log_validation(row)
            if on_validation and distributed.get_rank() == 0:
                on_validation(row)

        trainer.fit(validate, callbacks)
        if 1 in config.train.validate_at and not distributed.run_on_rank_zero(lambda: _is_validated(run, trainer.step)):
            validate(trainer.step)  # the run resumed at its last step
        if finish:
            finalize_run(config, validator, images["test"], logger)
    return run


def _create_model(config: Config, initial: SavedModel | None, prepare_model: Callable[[Model], None] | None) -> Model:
    torch.manual_seed(config.seed)
    model = build_model(config, pretrained=config.init is None)
    if initial:
        copy_weights(initial, model, config)
    if prepare_model:
        prepare_model(model)
    if model.requires_gradient_steps:
        check_batch_size(config.train, distributed.get_world_size())
    return model


def _is_validated(run: Run, step: int) -> bool:
    return any(row["step"] == step for row in read_json_lines(run.validation_file))


def _read_stored_state(directory: Path | None, config: Config) -> dict[str, Any]:
    """Return the content of run.json, or {} for a new run. A wrong `directory` fails here, before any slow work."""
    if directory is None:
        return {}
    run = Run(directory)
    check_config(run, config)
    return run.state if run.exists else {}


@contextmanager
def _open_logger(config: Config, run: Run, quiet: bool) -> Iterator[MetricsLogger]:
    """Yield a logger, and record an error of the block in run.json."""
    logger, failed = MetricsLogger(config, run, quiet), False
    try:
        yield logger
    except Exception as error:
        failed = not isinstance(error, StoppedError)
        if failed and distributed.get_rank() == 0:
            with suppress(OSError):  # a full disk must not hide `error`
                run.update_state(error=str(error).partition("\n")[0] or repr(error))
        raise
    finally:
        logger.close(failed)
