"""The checks of `distill doctor`. Each returns what it measured, or raises `UserError`."""

import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from distill import distributed
from distill.config import Config, DataConfig, build_model
from distill.data import open_data
from distill.device import choose_precision, get_device
from distill.inference.scorer import Scorer
from distill.models import get_model_class
from distill.models.weights import RANDOM, find_cached_weights
from distill.settings import Settings
from distill.signals import StoppedError
from distill.training.initialization import find_model_file
from distill.training.train import train
from distill.training.trainer import Trainer
from shards.cache import get_cache_directory
from shards.dataset import is_shard_dataset
from shards.errors import UserError
from shards.external import is_external_source
from shards.geometry import Geometry
from shards.images import decode_image
from shards.parallel import get_cpu_count, prefetch
from shards.sources.registry import list_source
from shards.synthetic import write_demo_dataset

MEASURE_SECONDS = 2
COLLECTIVE_SECONDS = 120  # includes the start of the processes, on a node that may be busy
ALL_REDUCE_BYTES = 64 * 2**20
MIN_SHARED_MEMORY_BYTES = 2**30
MIN_USEFUL_SPEEDUP = 1.4
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class StepTimer:
    """A `Trainer` callback that measures the step rate after `warm_up_steps`, and stops the run after `seconds`."""

    def __init__(self, seconds: float, warm_up_steps: int = 1) -> None:
        self.seconds, self.warm_up_steps = seconds, warm_up_steps
        self.start: tuple[int, float] | None = None  # step and time
        self.steps_per_second = 0.0

    def __call__(self, trainer: Trainer) -> None:
        if trainer.step < self.warm_up_steps:
            return
        now = time.perf_counter()
        if self.start is None:
            self.start = trainer.step, now
            return
        start_step, start_time = self.start
        self.steps_per_second = (trainer.step - start_step) / (now - start_time)
        (is_done,) = distributed.all_reduce_any([now - start_time >= self.seconds], trainer.data.device)
        if is_done:
            raise StoppedError("The step rate is measured.")


def check_devices(config: Config) -> str:
    cpus = f"{get_cpu_count()} CPU cores; PyTorch {torch.__version__}"
    if get_device().type == "cpu":
        return f"no GPU in use; {cpus}"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return "; ".join([*(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus), cpus])


def check_precision(config: Config) -> str:
    precision = choose_precision(config.train.precision)
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    on_device = matrix.to(get_device(), DTYPES[precision])
    expected = matrix.double() @ matrix.double()
    error = float(((on_device @ on_device).cpu() - expected).norm() / expected.norm())
    if not error < 0.02:
        raise UserError(f"a {precision} matrix product has a relative error of {error:.2g}. Check the device.")
    return f"{precision}; a matrix product is within {error:.0e} of float64"


def check_collectives(config: Config) -> str:
    """All-reduce among one process for each GPU, or two CPU processes."""
    is_cuda = get_device().type == "cuda"
    backend, world_size = ("NCCL", torch.cuda.device_count()) if is_cuda else ("gloo", 2)
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(world_size, multiprocessing.get_context("spawn")) as executor,
    ):
        run_rank = partial(_time_all_reduce, world_size=world_size, store_file=f"{directory}/store")
        try:
            seconds = max(executor.map(run_rank, range(world_size), timeout=COLLECTIVE_SECONDS))
        except (TimeoutError, RuntimeError) as error:
            executor.kill_workers()
            cause = str(error).partition("\n")[0] or f"no result within {COLLECTIVE_SECONDS} s"
            raise UserError(f"a {backend} all-reduce among {world_size} processes failed: {cause}") from None
    if world_size == 1:
        return f"{backend} starts; there is one GPU, so no bandwidth is measured"
    return f"{backend} all-reduce among {world_size} processes at {ALL_REDUCE_BYTES / seconds / 1e9:.1f} GB/s"


def _time_all_reduce(rank: int, world_size: int, store_file: str) -> float:
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    distributed.init_process_group(store=dist.FileStore(store_file, world_size), rank=rank, world_size=world_size)
    values = torch.ones(ALL_REDUCE_BYTES // 4, device=get_device())
    for expected in (world_size, world_size**2):  # the first one opens the connections
        started_at = time.perf_counter()
        dist.all_reduce(values)
        if (actual := values[-1].item()) != expected:
            raise RuntimeError(f"the sum is {actual}, expected {expected}")
    seconds = time.perf_counter() - started_at
    dist.destroy_process_group()
    return seconds


def check_weights(config: Config) -> str:
    if config.init:
        return f"taken from {find_model_file(config.init)}"
    names = []
    for option in get_model_class(config.arch).list_backbone_options():
        name, file = config.model[option], config.model[f"{option}_weights"]
        if file and file != RANDOM and not Path(file).is_file():
            raise UserError(f"{file}: no such weights file.")
        if not file and not find_cached_weights(name):
            raise UserError(f"{name} is not cached. Run `distill fetch` with the same flags where there is a network.")
        names.append(file or name)
    return f"available without a network: {', '.join(names)}"


def check_shared_memory(config: Config) -> str:
    free_bytes = shutil.disk_usage("/dev/shm").free
    description = f"{free_bytes / 2**30:.2f} GiB free in /dev/shm"
    if free_bytes < MIN_SHARED_MEMORY_BYTES and torch.cuda.device_count() > 1:
        raise UserError(f"{description}, and NCCL needs 1 GiB. In a container, raise --shm-size.")
    return description


def check_cache(config: Config) -> str:
    directory = get_cache_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise UserError(f"{directory}: is not writable. Set DISTILL_CACHE to another directory.")
    return f"{shutil.disk_usage(directory).free / 2**30:.0f} GiB free in {directory}"


def check_read_rate(config: Config) -> str:
    if config.data.is_demo:
        return "not measured; give --data"
    image_count, started_at = 0, time.perf_counter()
    with closing(prefetch(lambda read: read(), _list_image_readers(config))) as images:
        for _ in images:
            if image_count == 0:
                started_at = time.perf_counter()  # excludes listing the source
            image_count += 1
            if time.perf_counter() - started_at > MEASURE_SECONDS:
                break
    if image_count < 2:
        raise UserError(f"{config.data.source}: has {image_count} images.")
    return f"{(image_count - 1) / (time.perf_counter() - started_at):.0f} images/s read and decoded, over {image_count}"


def _list_image_readers(config: Config) -> Iterator[Callable[[], np.ndarray]]:
    """A source is read in place, since packing it can take longer than a minute."""
    source = Path(config.data.source)
    if is_external_source(config.data.source) or is_shard_dataset(source):
        dataset = open_data(config)
        return (partial(dataset.read_pixels, record) for record in dataset.records)
    return (partial(decode_image, sample.image) for sample in list_source(source, config.data.layout).samples)


def check_step_rate(config: Config) -> str:
    """Half the batch on one device is what each of twice as many devices would compute."""
    if not get_model_class(config.arch).requires_gradient_steps:
        rate = _measure_inputs_per_second(config)
        return f"{config.arch} takes no gradient steps; it scores {rate:.1f} images or tiles/s"
    batch_size = config.train.batch_size
    rate = _measure_steps_per_second(config, batch_size)
    description = f"{config.arch} takes {rate:.2f} steps/s of {batch_size} images, {rate * batch_size:.1f} images/s"
    if batch_size % (2 * config.train.accumulate):
        return f"{description}. This batch is not divisible between two devices"
    speedup = _measure_steps_per_second(config, batch_size // 2) / rate
    devices = "GPUs" if get_device().type == "cuda" else "nodes"
    advice = "would help" if speedup >= MIN_USEFUL_SPEEDUP else "would not help without a larger --batch-size"
    return f"{description}. Two {devices} would be at most {min(speedup, 2):.2f}x as fast, so more {devices} {advice}"


def _measure_inputs_per_second(config: Config) -> float:
    scorer = Scorer(build_model(config, pretrained=False), Geometry(config.image.size), config).to(get_device())
    canvases = np.zeros((scorer.batch_size, *config.image.size, 3), np.uint8)
    scorer.score(canvases)  # warm-up
    input_count, started_at = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started_at) < MEASURE_SECONDS:
        scorer.score(canvases)
        input_count += len(canvases)
    return input_count / seconds


def _measure_steps_per_second(config: Config, batch_size: int) -> float:
    """Run the training function on a few generated images, with random weights and without compilation."""
    timer = StepTimer(MEASURE_SECONDS)
    settings: Settings = {
        f"model.{name}_weights": RANDOM for name in get_model_class(config.arch).list_backbone_options()
    }
    settings |= {"train.steps": 10**6, "train.batch_size": batch_size, "train.compile": False, "wandb.mode": "off"}
    with tempfile.TemporaryDirectory() as directory, suppress(StoppedError):
        write_demo_dataset(Path(directory, "images"), train=6, test=0, side=64)
        data = DataConfig(source=f"{directory}/images")
        timed_config = config.with_overrides(settings).model_copy(update={"data": data, "init": None})
        train(timed_config, Path(directory, "run"), quiet=True, finish=False, callbacks=[timer])
    if not timer.steps_per_second:
        raise UserError("training was stopped before two steps had finished.")
    return timer.steps_per_second


CHECKS: dict[str, Callable[[Config], str]] = {
    "devices": check_devices,
    "precision": check_precision,
    "collectives": check_collectives,
    "weights": check_weights,
    "shared memory": check_shared_memory,
    "cache": check_cache,
    "data": check_read_rate,
    "step rate": check_step_rate,
}
