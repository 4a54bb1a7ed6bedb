"""Prints the peak memory, in MB, of indexing a source and streaming one epoch of it.

Usage: python -m tests.shards.external.measure_memory SOURCE
"""

import os
import re
import sys
from pathlib import Path

from shards.external import open_external_dataset
from shards.geometry import Geometry
from shards.loader import ResizedImageDataset, iterate_training_batches
from shards.writer import PackOptions

BATCH_SIZE = 8


def get_peak_megabytes():
    """Unlike `ru_maxrss`, VmHWM is not inherited from the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


if __name__ == "__main__":
    os.environ["DISTILL_CACHE_LIMIT_GB"] = "0"
    images = ResizedImageDataset(open_external_dataset(sys.argv[1], PackOptions()), "train", Geometry((256, 256)))
    for _ in iterate_training_batches(images, BATCH_SIZE, 0, range(len(images) // BATCH_SIZE)):
        pass
    print(round(get_peak_megabytes(), 1))
