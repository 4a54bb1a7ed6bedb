"""The anomalib side of each comparison, run in its own environment: `peer.py TASK DIRECTORY [ARGUMENT...]`.

Each task writes its measurements to DIRECTORY/peer.json.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from timeit import timeit
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from anomalib.data import Folder
from anomalib.data.utils import read_image
from anomalib.engine import Engine
from anomalib.metrics import AUPRO, AUROC
from anomalib.models import Dinomaly, Patchcore, ReverseDistillation
from anomalib.models.components import KCenterGreedy
from lightning.pytorch import Callback, seed_everything

BATCH_SIZE = 8
WARM_UP_STEPS = 4
# A function that builds a model, and the arguments of the Engine that limit its training.
type TrainingPlan = tuple[Callable[[], Any], dict[str, Any]]


class StepTimer(Callback):
    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.end_times.append(time.perf_counter())


def _train_model(model: Any, directory: Path, batch_size: int = BATCH_SIZE, **limits: Any) -> list[float]:
    """Train on DIRECTORY/train with anomalib's Engine, and return the end time of each step."""
    data = Folder(
        "parts",
        directory / "train",
        train_batch_size=batch_size,
        num_workers=8 if torch.cuda.is_available() else 0,
        test_split_mode="none",
        val_split_mode="none",
        augmentations=model.pre_processor.transform.transforms[0],  # its resize, as images may differ in size
    )
    timer = StepTimer()
    settings = {"devices": 1, "logger": False, "limit_val_batches": 0, "enable_progress_bar": False}
    engine = Engine(callbacks=[timer], default_root_dir=directory / "results", **settings, **limits)
    engine.fit(model, datamodule=data)
    return timer.end_times


def measure_training_rate(
    directory: Path, backbone: str, batch_size: str, steps: str, precision: str
) -> dict[str, float]:
    model = ReverseDistillation(backbone=backbone, pre_trained=False)
    end_times = _train_model(
        model, directory, int(batch_size), max_steps=int(steps), max_epochs=-1, precision=precision
    )
    image_count = int(batch_size) * (len(end_times) - WARM_UP_STEPS)
    return {"rate": image_count / (end_times[-1] - end_times[WARM_UP_STEPS - 1])}


def _get_time_limits(seconds: float, precision: str) -> dict[str, Any]:
    return {"max_time": timedelta(seconds=seconds), "max_epochs": -1, "precision": precision}


def _plan_dinomaly(directory: Path, backbone: str, seconds: float, precision: str) -> TrainingPlan:
    """Time a few steps first, because the schedule needs the number of steps that fit in `seconds`."""

    def build_model() -> Any:
        # The default center crop would remove defects at the edges of the tiles.
        return Dinomaly(backbone, pre_processor=Dinomaly.configure_pre_processor((392, 392), 392))

    end_times = _train_model(build_model(), directory, max_steps=4, max_epochs=-1, precision=precision)
    step_seconds = (end_times[-1] - end_times[-3]) / 2
    return build_model, _get_time_limits(seconds, precision) | {"max_steps": int(seconds / step_seconds)}


def _plan_patchcore(directory: Path, backbone: str, seconds: float, precision: str) -> TrainingPlan:
    """Keep as many patches as can be selected in 80% of `seconds`, up to the default ratio of 0.1."""
    patch_count = len(list((directory / "train").iterdir())) * 32 * 32
    sampler = KCenterGreedy(torch.rand(patch_count, 384), sampling_ratio=2 / patch_count)
    sampler.select_coreset_idxs()
    seconds_per_patch = timeit(lambda: sampler.update_distances(torch.tensor(0)), number=20) / 20
    ratio = min(0.1, 0.8 * seconds / seconds_per_patch / patch_count)
    return partial(Patchcore, backbone, coreset_sampling_ratio=ratio), {}


PLANNERS = {"dinomaly": _plan_dinomaly, "patchcore": _plan_patchcore}


def fit_and_score(directory: Path, model_name: str, backbone: str, minutes: str, precision: str) -> dict[str, float]:
    """Train for `minutes`, then score the files in DIRECTORY/files.json. Planning is not timed."""
    seed_everything(0)
    build_model, limits = PLANNERS[model_name](directory, backbone, 60 * float(minutes), precision)
    started_at = time.perf_counter()
    model = build_model()
    step_count = len(_train_model(model, directory, **limits))
    trained_at = time.perf_counter()
    model.eval()
    files = json.loads((directory / "files.json").read_text())
    with torch.inference_mode():
        images = (read_image(file, as_tensor=True)[None] for file in files)
        outputs = [model.model(model.pre_processor.transform(image).to(model.device)) for image in images]
    scores = [float(output.pred_score) for output in outputs]
    np.savez(directory / "scores.npz", scores=scores, maps=[output.anomaly_map.squeeze().cpu() for output in outputs])
    return {
        "steps": step_count,
        "training_seconds": trained_at - started_at,
        "seconds": time.perf_counter() - started_at,
    }


def measure_metrics(directory: Path) -> dict[str, float]:
    initial_kilobytes, started_at = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    fields = ["anomaly_map", "gt_mask"]
    meters = {"pixel_auroc": AUROC(fields=fields), "aupro": AUPRO(fields=fields)}
    for file in sorted(directory.glob("maps-*.npz")):
        batch = SimpleNamespace(**{name: torch.from_numpy(array) for name, array in np.load(file).items()})
        for meter in meters.values():
            meter.update(batch)
    metrics = {name: float(meter.compute()) for name, meter in meters.items()}
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes
    return metrics | {"seconds": time.perf_counter() - started_at, "megabytes": kilobytes / 1024}


TASKS: dict[str, Callable[..., Any]] = {
    "rate": measure_training_rate,
    "fit": fit_and_score,
    "metrics": measure_metrics,
}


def main() -> None:
    task, directory, *arguments = sys.argv[1:]
    measurements = TASKS[task](Path(directory), *arguments)
    Path(directory, "peer.json").write_text(json.dumps(measurements))


if __name__ == "__main__":
    main()
