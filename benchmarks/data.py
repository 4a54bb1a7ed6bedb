"""Our loader against torchvision's ImageFolder (`throughput`), and cost by the number of images (`growth`)."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.common import DISTILL, format_spread, measure_process, run_benchmarks
from shards.geometry import Geometry
from shards.images import write_png
from shards.loader import ResizedImageDataset, iterate_training_batches
from shards.parallel import prefetch
from shards.synthetic import draw_washer
from shards.writer import pack_dataset

IMAGE_SIDE, BATCH_SIZE, WORKER_COUNT, ROUND_COUNT = 256, 16, 2, 3
# A script, so that the measured process does not import torch.
READ_EPOCH_SCRIPT = """
import pathlib, sys
from shards.dataset import ShardDataset
from shards.geometry import Geometry
from shards.loader import ResizedImageDataset, iterate_training_batches
images = ResizedImageDataset(ShardDataset(pathlib.Path(sys.argv[1])), "train", Geometry((128, 128)), memory=0)
for _ in iterate_training_batches(images, 16, 0, range(len(images) // 16), workers=2): pass
"""


def write_images(directory: Path, count: int, drawn_side: int, stored_side: int) -> None:
    def write_image(index: int) -> None:
        pixels, _ = draw_washer(np.random.default_rng(index), drawn_side)
        image = Image.fromarray(pixels).resize((stored_side, stored_side))
        write_png(directory / "good" / f"{index}.png", np.asarray(image))

    list(prefetch(write_image, range(count)))


def measure_rate(batches: Iterable[torch.Tensor]) -> float:
    """Return images per second. The first batch is not timed, because it starts the workers."""
    iterator = iter(batches)
    next(iterator)
    started_at = time.perf_counter()
    image_count = sum(len(batch) for batch in iterator)
    return image_count / (time.perf_counter() - started_at)


def iterate_torchvision_batches(directory: Path, step_count: int) -> Iterable[torch.Tensor]:
    images = ImageFolder(directory, v2.Compose([v2.Resize((IMAGE_SIDE, IMAGE_SIDE)), v2.PILToTensor()]))
    sampler = RandomSampler(images, num_samples=step_count * BATCH_SIZE)
    return (batch for batch, _ in DataLoader(images, BATCH_SIZE, sampler=sampler, num_workers=WORKER_COUNT))


def iterate_our_batches(images: ResizedImageDataset) -> Iterable[torch.Tensor]:
    batches = iterate_training_batches(images, BATCH_SIZE, 0, range(1000), workers=WORKER_COUNT)
    return (torch.from_numpy(pixels) for _, pixels in batches)


def measure_throughput(directory: Path) -> None:
    write_images(directory / "large", 100, 1024, 1024)
    write_images(directory / "reduced", 100, 1024, IMAGE_SIDE)
    dataset = pack_dataset(directory / "large", directory / "pack")
    geometry = Geometry((IMAGE_SIDE, IMAGE_SIDE))
    started_at = time.perf_counter()
    in_memory = ResizedImageDataset(dataset, "train", geometry)
    print(f"resized copy, made once: {len(in_memory) / (time.perf_counter() - started_at):.0f} images/s")
    on_disk = ResizedImageDataset(dataset, "train", geometry, memory=0)
    loaders = {
        "ImageFolder, 1024 px files": lambda: iterate_torchvision_batches(directory / "large", 20),
        "ImageFolder, reduced files": lambda: iterate_torchvision_batches(directory / "reduced", 100),
        "ours, in memory": lambda: iterate_our_batches(in_memory),
        "ours, from the cache file": lambda: iterate_our_batches(on_disk),
    }
    for name, create_loader in loaders.items():
        rates = [measure_rate(create_loader()) for _ in range(ROUND_COUNT)]
        print(f"{name}: {format_spread(rates, 0)} images/s", flush=True)


def measure_growth(directory: Path) -> None:
    for image_count in (5000, 50_000):
        source, pack = directory / f"source-{image_count}", directory / f"pack-{image_count}"
        write_images(source, image_count, 96, 96)
        pack_seconds, pack_megabytes = measure_process(*DISTILL, "pack", source, pack)
        read_seconds, read_megabytes = measure_process(sys.executable, "-c", READ_EPOCH_SCRIPT, pack)
        print(
            f"{image_count} images: pack {pack_seconds:.1f} s, {pack_megabytes:.0f} MB; "
            f"read {read_seconds:.1f} s, {read_megabytes:.0f} MB"
        )


if __name__ == "__main__":
    run_benchmarks(throughput=measure_throughput, growth=measure_growth)
