"""Capture of the whole training step in one CUDA graph, as in "CUDA Graphs" of PyTorch's CUDA semantics notes."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from distill import distributed
from distill.training.checkpoint import Snapshot, TrainingState
from distill.training.step import TrainingStep

WARM_UP_STEPS = 3
DDP_WARM_UP_STEPS = 11  # DDP rebuilds its buckets, and times its first 10 iterations on the host
TERM_TOLERANCE = 0.01
GRADIENT_TOLERANCE = 0.2  # relative; half-precision backward kernels are not deterministic


class CaptureError(Exception):
    """The step cannot run as a CUDA graph. Every rank raises it, with the training state unchanged."""


class StepGraph:
    """Replays `TrainingStep.run`. Capturing leaves `state` as it was, so a resumed run takes the same steps."""

    def __init__(self, step: TrainingStep, state: TrainingState) -> None:
        self.graph = torch.cuda.CUDAGraph()
        initial = state.take_snapshot(0).clone()
        try:
            for _ in range(DDP_WARM_UP_STEPS if step.is_distributed else WARM_UP_STEPS):
                step.run()
            _require_success(_find_host_read(step))
            expected = _run_from_snapshot(step.run, state, initial)
            _require_success(self._capture(step))
            actual = _run_from_snapshot(self.replay, state, initial)
            _require_success(_compare_results(actual, expected))
        except CaptureError:
            self.close()
            if step.is_distributed:  # an aborted backward pass leaves a reduction open, and DDP has no public reset
                step.module.reducer._reset_state()
            state.restore(initial)
            raise
        state.restore(initial)

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.terms.clone()  # the next replay overwrites `terms`

    def close(self) -> None:
        """NCCL cannot destroy a communicator while a graph holds its collectives."""
        self.graph.reset()

    def _capture(self, step: TrainingStep) -> str | None:
        try:
            # "thread_local" permits CUDA calls on other threads, such as NCCL's watchdog.
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
                self.terms = step.run()
        except RuntimeError as error:
            return f"capture failed: {str(error.__context__ or error).splitlines()[0]}"
        return None


def _require_success(failure: str | None) -> None:
    if failures := [cause for cause in distributed.all_gather_objects(failure) if cause]:
        raise CaptureError(failures[0])


def _find_host_read(step: TrainingStep) -> str | None:
    """A host read would abort the capture in the middle of a step, so detect it in a plain step."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step.run()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    reads = (warning for warning in caught if "called a synchronizing CUDA operation" in str(warning.message))
    return next((f"{read.filename}, line {read.lineno} synchronizes with the host" for read in reads), None)


def _run_from_snapshot(run: Callable[[], Tensor], state: TrainingState, initial: Snapshot) -> tuple[Tensor, Tensor]:
    """Return the loss terms of one step, and its change of Adam's first moment, which depends on every gradient."""
    state.restore(initial)
    terms = run()
    tensors = state.take_snapshot(1).tensors
    changes = [(tensors[key] - initial.tensors[key]).flatten() for key in tensors if key.startswith("exp_avg/")]
    return terms, torch.cat(changes)


def _compare_results(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> str | None:
    (terms, change), (expected_terms, expected_change) = actual, expected
    if not torch.allclose(terms, expected_terms, rtol=TERM_TOLERANCE, atol=1e-4):
        return f"the first replay gave the loss terms {terms.tolist()}, and the plain step {expected_terms.tolist()}"
    if not (change - expected_change).norm() <= GRADIENT_TOLERANCE * expected_change.norm():
        return "the gradients of the first replay differ from those of the plain step"
    return None
