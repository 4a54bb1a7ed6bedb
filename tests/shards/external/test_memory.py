import subprocess
import sys
from pathlib import Path

import pytest

from tests.shards.external.support import make_sample, write_shard

SHARD_SAMPLE_COUNT = 25


def measure_peak_megabytes(source):
    command = [sys.executable, "-m", "tests.shards.external.measure_memory", source]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


@pytest.mark.extended
def test_memory_is_flat_at_ten_times_the_data(http_proxy):
    for number in range(40):
        seeds = range(number * SHARD_SAMPLE_COUNT, (number + 1) * SHARD_SAMPLE_COUNT)
        write_shard(f"train-{number}.tar", [make_sample(seed, (256, 256, 3), cls=0) for seed in seeds])
    data_megabytes = sum(path.stat().st_size for path in Path().glob("*.tar")) / 1e6
    http_proxy.choose_fault = lambda count: "truncate" if count % 20 == 0 else None
    small, large = (measure_peak_megabytes(f"{http_proxy.url}/train-{{0..{last}}}.tar") for last in (3, 39))
    print(f"Peak memory: {small} MB, and {large} MB for ten times the data ({data_megabytes:.0f} MB)")
    assert large - small < 0.15 * data_megabytes
