"""The training loop: step, log, validate, save."""

import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext

import numpy as np
import torch
from accelerate.accelerator import Accelerator
from torch import Tensor

from distill import distributed
from distill.config import AugmentConfig, Config
from distill.data import TrainingData, load_good_images
from distill.device import configure_kernels
from distill.feature_loader import FeatureSpill, TeacherFeatureLoader
from distill.models import Model
from distill.signals import StoppedError, StopRequest
from distill.training.accelerator import should_compile
from distill.training.checkpoint import CheckpointManager, TrainingState
from distill.training.cuda_graph import CaptureError, StepGraph
from distill.training.loggers import MetricsLogger
from distill.training.optimizer import build_optimizer, get_learning_rate
from distill.training.step import TrainingStep, recompute_batch_norm_stats
from distill.training.sync_batchnorm import convert_sync_batchnorm
from shards.loader import ResizedImageDataset, get_batch_indices, iterate_training_batches

GPU_STEPS_PER_SYNC = 20

Batch = tuple[np.ndarray, np.ndarray | None]  # tile indices, and their pixels unless those are cached on the device
Callback = Callable[["Trainer"], None]


class Trainer:
    def __init__(
        self,
        config: Config,
        data: TrainingData,
        training_step: TrainingStep | None,
        checkpoints: CheckpointManager,
        logger: MetricsLogger,
        stop: StopRequest,
    ) -> None:
        """`training_step` is None for a model without gradient steps."""
        self.config, self.data, self.training_step = config, data, training_step
        self.checkpoints, self.logger, self.stop = checkpoints, logger, stop
        self.step_count = count_steps(config, data) if training_step else 0
        self.validation_steps = {math.ceil(fraction * self.step_count - 1e-9) for fraction in config.train.validate_at}
        resumed_step = checkpoints.resume()
        self.is_resumed = resumed_step is not None
        self.step = resumed_step or 0  # the number of finished steps
        self.graph: StepGraph | None = None
        self._pending_terms: list[Tensor] = []

    def fit(self, validate: Callable[[int], None], callbacks: Sequence[Callback] = ()) -> None:
        """Train to `step_count`. Each of `callbacks` is called whenever loss terms have been logged."""
        if self.training_step is None:
            return self._fit_without_gradients(validate)
        with self._open_batches(self.training_step) as batches:
            for batch in batches:
                self.train_step(batch)
                if not self._must_synchronize():
                    continue
                self._log_steps()
                for callback in callbacks:
                    callback(self)
                if self.step in self.validation_steps:
                    with recompute_batch_norm_stats(self.data) if self.step < self.step_count else nullcontext():
                        validate(self.step)
                    self.data.model.train()
                self._save_or_stop()

    def train_step(self, batch: Batch) -> None:
        """Queue one optimizer step on the device, without waiting for it."""
        assert self.training_step
        self._load_inputs(batch)
        terms = self.graph.replay() if self.graph else self.training_step.run()
        # NCCL's watchdog does not see the collectives in a graph. This one times out if another rank hangs.
        self._pending_terms.append(distributed.all_reduce_sum(terms))
        self.step += 1

    def _fit_without_gradients(self, validate: Callable[[int], None]) -> None:
        if self.is_resumed:
            return
        with self.stop.handle_signals("SIGINT", "SIGTERM"), configure_kernels(allow_tf32=False, autotune=False):
            self._fit_model()
        if self.validation_steps:
            validate(0)
        self.checkpoints.save(0)

    @torch.no_grad()
    def _fit_model(self) -> None:
        with closing(FeatureSpill(self.checkpoints.run.directory)) as spill:
            self.data.model.fit(TeacherFeatureLoader(self.data, self.config.seed, self.stop, spill))

    @contextmanager
    def _open_batches(self, training_step: TrainingStep) -> Iterator[Iterator[Batch]]:
        """Prepare the model, the step and the logger, and yield the remaining batches."""
        steps = range(self.step, self.step_count)
        if not steps:
            yield iter(())
            return
        with ExitStack() as stack:
            stack.enter_context(self.stop.handle_signals("SIGINT", "SIGTERM"))
            allow_tf32 = self.config.train.precision != "fp32"
            with configure_kernels(allow_tf32, autotune=False), training_step.accelerator.autocast():
                self._prepare_data(training_step)
            stack.enter_context(configure_kernels(allow_tf32, autotune=True))
            batches = stack.enter_context(closing(self._iterate_batches(steps, training_step.rank_slice)))
            first_batch = next(batches)
            self._load_inputs(first_batch)
            if should_compile(self.config.train, self.data.device, self.step_count):
                training_step.compile()
            if self.config.train.cuda_graph and self.data.device.type == "cuda":
                self._capture_graph(training_step, stack)
            self.checkpoints.keep_finite_state(self.step)
            self.logger.start_progress(steps)
            stack.callback(self.logger.stop_progress)
            yield itertools.chain([first_batch], batches)

    def _prepare_data(self, training_step: TrainingStep) -> None:
        reads_tiles_again = self.step_count * len(training_step.indices) > self.data.images.tile_count
        if reads_tiles_again:
            self.data.cache_pixels()
        if reads_tiles_again and self.config.train.cache_teacher and self.config.augment == AugmentConfig():
            self.data.cache_features()
        if self.step == 0:
            self._fit_model()

    def _capture_graph(self, training_step: TrainingStep, stack: ExitStack) -> None:
        try:
            self.graph = stack.enter_context(closing(StepGraph(training_step, self.checkpoints.state)))
        except CaptureError as error:
            if distributed.get_rank() == 0:
                print(f"Training without a CUDA graph, which is slower: {error}.", file=sys.stderr)

    def _iterate_batches(self, steps: range, rank_slice: slice) -> Generator[Batch]:
        images, batch_size, seed = self.data.images, self.config.train.batch_size, self.config.seed
        if self.data.pixels is not None:
            for step in steps:
                yield get_batch_indices(images.tile_count, batch_size, seed, step)[rank_slice], None
        else:
            yield from iterate_training_batches(images, batch_size, seed, steps, rank_slice)

    def _load_inputs(self, batch: Batch) -> None:
        assert self.training_step
        learning_rate = get_learning_rate(self.config.optim, self.step, self.step_count)
        self.training_step.load_inputs(self.step, *batch, learning_rate)

    def _is_checkpoint_step(self) -> bool:
        return self.step == self.step_count or self.checkpoints.is_scheduled(self.step)

    def _must_synchronize(self) -> bool:
        interval = GPU_STEPS_PER_SYNC if self.data.device.type == "cuda" else 1
        return self.step % interval == 0 or self.step in self.validation_steps or self._is_checkpoint_step()

    def _log_steps(self) -> None:
        """Log the pending loss terms, as means over the ranks. Raise `DivergenceError` at the first non-finite one."""
        assert self.training_step
        values_by_step = (torch.stack(self._pending_terms) / distributed.get_world_size()).tolist()
        self._pending_terms.clear()
        rows: list[dict[str, float]] = []
        for step, values in enumerate(values_by_step, self.step - len(values_by_step) + 1):
            terms = dict(zip(self.training_step.term_names, values))
            if non_finite := [f"{name} is {value}" for name, value in terms.items() if not math.isfinite(value)]:
                self.logger.log_steps(rows)
                raise self.checkpoints.save_after_divergence(f"at step {step} {', '.join(non_finite)}")
            rows.append({"step": step, **terms, "lr": get_learning_rate(self.config.optim, step - 1, self.step_count)})
        self.logger.log_steps(rows)

    def _save_or_stop(self) -> None:
        flags = [bool(self.stop), self.checkpoints.is_overdue()]
        must_stop, is_overdue = distributed.all_reduce_any(flags, self.data.device)
        if must_stop or is_overdue or self._is_checkpoint_step():
            self.checkpoints.save(self.step)
        if must_stop:
            directory = self.checkpoints.run.directory
            raise StoppedError(f"Stopped and saved at step {self.step}. Repeat the command with --out {directory}.")
        self.checkpoints.keep_finite_state(self.step)


def count_steps(config: Config, data: TrainingData) -> int:
    train = config.train
    return train.steps or math.ceil((train.epochs or 0) * data.images.tile_count / train.batch_size)


def build_trainer(
    config: Config,
    model: Model,
    images: ResizedImageDataset,
    accelerator: Accelerator,
    logger: MetricsLogger,
    stop: StopRequest,
) -> Trainer:
    """Move `model` to the device, and resume the logger's run from its newest checkpoint."""
    device = accelerator.device
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    data = TrainingData(model, load_good_images(images) if model.supports_holdout else images, device)
    optimizer = training_step = None
    if model.requires_gradient_steps:
        # With an explicit fp32, one process also converts, so that it rounds as several do.
        if distributed.get_world_size() > 1 or config.train.precision == "fp32":
            convert_sync_batchnorm(model)
        optimizer = build_optimizer(model, config.optim, device)
        training_step = TrainingStep(config, data, optimizer, accelerator)
    checkpoints = CheckpointManager(logger.run, TrainingState(model, optimizer, accelerator.scaler), config.train)
    return Trainer(config, data, training_step, checkpoints, logger, stop)
