"""Background `distill` processes, and copies of a model with other thresholds."""

import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

from distill.inference.serialization import SavedModel
from tests.support import wait_until


@contextmanager
def start_command(output_file, *arguments, **options):
    """Yield the process, and kill it on exit. It shares this network namespace, so that a client can connect."""
    command = [sys.executable, "-m", "distill.cli", *map(str, arguments)]
    with (
        Path(output_file).open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def wait_for_output(output_file, pattern, process):
    def has_output():
        assert process.poll() is None, Path(output_file).read_text()
        return re.search(pattern, Path(output_file).read_text())

    wait_until(has_output)
    return has_output()


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    session: requests.Session
    directory: Path

    @property
    def log_file(self):
        return self.directory / "log/predictions.csv"

    def post_image(self, content, **parameters):
        return self.session.post(f"{self.url}/predict", content, params=parameters, timeout=60)

    def get_health(self):
        return self.session.get(f"{self.url}/health", timeout=60).json()

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.session.get(f"{self.url}/metrics", timeout=60).text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def start_server(directory, model, *flags, **options):
    arguments = "serve", model, "--port", 0, "--out", directory / "log", *flags
    with start_command(directory / "output.txt", *arguments, **options) as process, requests.Session() as session:
        session.trust_env = False  # no proxy
        url = wait_for_output(directory / "output.txt", r"Listening on (http://127\.0\.0\.1:\d+)", process)[1]
        yield Server(process, url, session, directory)


def save_with_calibration(model_file, path, thresholds=None, **fields):
    """Save a copy of a model with other calibration `fields`, and with `thresholds` by category. Return its id."""
    saved = SavedModel.load(model_file)
    calibration = saved.metadata.calibration.model_copy(update=fields)
    by_category = {
        name: calibration.model_copy(update={"threshold": value}) for name, value in (thresholds or {}).items()
    }
    calibration = calibration.model_copy(update={"by_category": by_category})
    saved.metadata = saved.metadata.model_copy(update={"calibration": calibration})
    saved.save(Path(path))
    return calibration.id


def count_lines(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0
