"""`distill serve` under concurrent clients with a model switch midway, beside batch `distill predict`.

Usage: python -m benchmarks.serving MODEL IMAGES [--requests 10000]
"""

import csv
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import cycle, islice
from pathlib import Path
from shutil import copy

import click
import numpy as np
import psutil

from benchmarks.common import DISTILL, link_all, measure_process, open_benchmark_directory
from distill.deployment.good_images import list_images
from distill.runs import Run
from shards.files import atomic_write

INTERVAL_COUNT = 10


@dataclass(frozen=True)
class Sample:
    status: int  # 0 if the connection failed
    latency: float
    finished_at: float
    megabytes: float  # the server's resident memory


@contextmanager
def start_server(model: Path, directory: Path) -> Iterator[tuple[psutil.Process, int]]:
    """Yield the process and its port."""
    command = [*DISTILL, "serve", str(model), "--port", "0", "--out", str(directory)]
    environment = {name: value for name, value in os.environ.items() if name != "DISTILL_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            matches = (re.match(r"Listening on http://127\.0\.0\.1:(\d+)", line) for line in process.stdout)
            match = next(filter(None, matches), None) or sys.exit("The server did not start.")
            yield psutil.Process(process.pid), int(match[1])
        finally:
            process.terminate()


def point_link(link: Path, target: Path) -> None:
    with atomic_write(link) as temporary:
        temporary.symlink_to(target)


def copy_model(model: Path, directory: Path) -> str:
    """Copy the model's files into the new `directory`, and return the name of the one to open."""
    model_file = Run(model).require_model() if model.is_dir() else model
    directory.mkdir()
    for file in [model_file, model_file.with_suffix(".bin")] if model_file.suffix == ".xml" else [model_file]:
        copy(file, directory)
    return model_file.name


def read_log(directory: Path) -> list[dict[str, str]]:
    with (directory / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def compute_rate(rows: Sequence[dict[str, str]]) -> float:
    """Return rows a second. The first tenth is the warm-up, so neither command's start-up counts."""
    times = [datetime.fromisoformat(row["time"]).timestamp() for row in rows[len(rows) // 10 :]]
    return (len(times) - 1) / (times[-1] - times[0])


def measure_predict(model: Path, files: Sequence[Path], image_count: int, directory: Path) -> float:
    input_directory = link_all(islice(cycle(files), image_count), directory / "images")
    measure_process(*DISTILL, "predict", model, input_directory, "--out", directory / "output")
    return compute_rate(read_log(directory / "output"))


def send_requests(
    server: psutil.Process, port: int, files: Sequence[Path], indices: Iterator[int], switch_index: int, link: Path
) -> list[Sample]:
    """One client, which takes request numbers from the shared `indices`."""
    samples = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        for index in indices:
            if index == switch_index:
                point_link(link, Path("second"))
            body, started_at = files[index % len(files)].read_bytes(), time.perf_counter()
            try:
                connection.request("POST", f"/predict?name={index}", body)
                response = connection.getresponse()
                json.load(response)
                status = response.status
            except OSError, http.client.HTTPException:
                connection.close()
                status = 0
            now = time.perf_counter()
            samples.append(Sample(status, now - started_at, now, server.memory_info().rss / 2**20))
    return samples


def count_switches(port: int) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        match = re.search(r"^distill_model_switches_total (\d+)", connection.getresponse().read().decode(), re.M)
    assert match
    return int(match[1])


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--requests", "request_count", default=10_000, show_default=True)
@click.option("--clients", "client_count", default=32, show_default=True)
@click.option("--second-model", type=click.Path(exists=True, path_type=Path), help="Default: a copy of MODEL.")
def main(model: Path, images: Path, request_count: int, client_count: int, second_model: Path | None) -> None:
    files = [Path(file).absolute() for file in list_images([images])]
    with open_benchmark_directory() as directory:
        name = copy_model(model, directory / "first")
        if copy_model(second_model or model, directory / "second") != name:
            raise click.UsageError("--second-model must have the same file name as MODEL.")
        point_link(link := directory / "latest", Path("first"))
        # `predict` runs before and after the server, so that a change in the machine's speed shows.
        predict_rates = [measure_predict(model, files, request_count // 4, directory / "before")]
        indices = iter(range(request_count))
        with start_server(link / name, directory / "log") as (server, port), ThreadPoolExecutor(client_count) as pool:
            arguments = server, port, files, indices, request_count // 2, link
            futures = [pool.submit(send_requests, *arguments) for _ in range(client_count)]
            samples = sorted((sample for future in futures for sample in future.result()), key=lambda s: s.finished_at)
            switch_count = count_switches(port)
        rows = read_log(directory / "log")
        predict_rates.append(measure_predict(model, files, request_count // 4, directory / "after"))

    failures = Counter(sample.status for sample in samples if sample.status != 200)
    intervals = np.array_split([sample.megabytes for sample in samples], INTERVAL_COUNT)
    median, percentile_99, maximum = np.percentile([1000 * sample.latency for sample in samples], [50, 99, 100])
    serve_rate = compute_rate(rows)
    print(f"{len(samples)} requests from {client_count} clients: {failures.total()} failed {dict(failures) or ''}")
    print(f"Model switches: {switch_count}. Log: {len(rows)} rows of {len({row['path'] for row in rows})} requests")
    print(f"Latency: median {median:.0f} ms, 99th percentile {percentile_99:.0f} ms, maximum {maximum:.0f} ms")
    print("Median memory in each tenth of the requests, MB:", *(f"{np.median(values):.0f}" for values in intervals))
    print(f"predict: {predict_rates[0]:.1f} images/s before, {predict_rates[1]:.1f} after")
    print(f"serve:   {serve_rate:.1f} images/s, {serve_rate / np.mean(predict_rates):.0%} of predict")
    if failures or switch_count != 1 or len(rows) != request_count:
        sys.exit("Expected no failure, one model switch, and one row for each request.")


if __name__ == "__main__":
    main()
