"""The parameter count and the measured latency of the models in `distill compare`."""

import time
from collections.abc import Collection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from distill.device import get_device
from distill.inference.metadata import ModelMetadata
from distill.inference.scorer import Scorer
from distill.inference.serialization import TRAINED_ON, SavedModel
from distill.reports.compare_entries import Entry
from shards.errors import UserError

PARAMETERS, LATENCY = "parameters", "latency_ms"
COST_TITLES = {PARAMETERS: "parameters (M)", LATENCY: "latency (ms)"}
MIN_CALL_COUNT = 5
MIN_SECONDS = 0.25


def format_cost(metric: str, value: float) -> str:
    return f"{value / 1e6 if metric == PARAMETERS else value:.1f}"


def describe_latency() -> str:
    device = get_device()
    threads = f"{count} threads" if (count := torch.get_num_threads()) > 1 else "1 thread"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"a CPU with {threads}"
    return f"Latency is the median time to score one resized image in PyTorch, in fp32 on {name}."


def add_costs(entries: list[Entry], metrics: Collection[str]) -> list[str]:
    """Add the costs in `metrics` to each finished entry's metrics. Return a note for each model that does not load."""
    if COST_TITLES.keys().isdisjoint(metrics):
        return []
    costs: dict[Any, dict[str, float]] = {}
    notes = []
    for entry in entries:
        if entry.status != "finished":
            continue
        try:
            key = entry.model, _get_shapes(entry.model_file)  # equal for seeds, and for most categories
            if key not in costs:
                costs[key] = _measure_costs(SavedModel.load(entry.model_file).scorer, LATENCY in metrics)
            entry.metrics = entry.metrics | costs[key]
        except (UserError, OSError, SafetensorError) as error:
            notes.append(f"{entry.directory}: its parameters and latency were not measured: {error}")
    return list(dict.fromkeys(notes))


def _get_shapes(model_file: Path) -> tuple[Any, ...]:
    """Return the shapes of the input and of all weights, from the file's header."""
    with safe_open(model_file, "pt") as file:
        geometry = ModelMetadata.read(file.metadata() or {}, model_file).geometry
        shapes = [tuple(file.get_slice(name).get_shape()) for name in file.keys() if name != TRAINED_ON]  # noqa: SIM118
    return geometry.canvas, *shapes


def _measure_costs(scorer: Scorer, with_latency: bool) -> dict[str, float]:
    costs: dict[str, float] = {PARAMETERS: sum(parameter.numel() for parameter in scorer.parameters())}
    return costs | {LATENCY: 1000 * _measure_latency(scorer)} if with_latency else costs


def _measure_latency(scorer: Scorer) -> float:
    canvases = np.random.default_rng(0).integers(0, 256, (1, *scorer.geometry.canvas, 3), dtype=np.uint8)
    scorer.score(canvases)  # the first call selects kernels and allocates memory
    durations: list[float] = []
    while len(durations) < MIN_CALL_COUNT or sum(durations) < MIN_SECONDS:
        start = time.perf_counter()
        scorer.score(canvases)  # returns arrays, so it waits for the device
        durations.append(time.perf_counter() - start)
    return median(durations)
