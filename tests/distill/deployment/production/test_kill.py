"""Real processes on an export, which are killed and restarted."""

import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from distill import load
from tests.distill.deployment.production.support import count_lines, start_command, start_server
from tests.support import read_csv, run_cli, wait_until

IMAGE_COUNT = 60


@pytest.fixture(scope="module")
def export_file(tmp_path_factory, trained_run):
    run_directory = shutil.copytree(trained_run.directory, tmp_path_factory.mktemp("export") / "run")
    assert run_cli("export", run_directory) == 0
    return run_directory / "model.onnx"


@pytest.fixture
def image_file(dataset_directory):
    return dataset_directory / "test/stain/000.png"


@pytest.fixture
def environment_without_torch(tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/torch.py").write_text("raise SystemExit('torch was imported')")
    return os.environ | {"PYTHONPATH": f"{tmp_path / 'blocked'}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.mark.extended
@pytest.mark.parametrize("flags", [(), ("--watch",)], ids=["batch", "watch"])
def test_killed_predict_logs_each_file_once(export_file, image_file, environment_without_torch, flags):
    Path("camera").mkdir()
    files = [shutil.copy(image_file, f"camera/{index}.png") for index in range(IMAGE_COUNT)]
    command, log_file = ("predict", export_file, "camera", "--out", "log", *flags), "log/predictions.csv"
    with start_command("output.txt", *command, env=environment_without_torch) as process:
        wait_until(lambda: count_lines(log_file) > 3, process)
    first_rows = read_csv(log_file)[:-1]  # the last row may be incomplete
    assert len(first_rows) < IMAGE_COUNT - 1
    with start_command("output.txt", *command, env=environment_without_torch) as process:
        if flags:
            wait_until(lambda: count_lines(log_file) > IMAGE_COUNT, process)
            process.terminate()
        assert process.wait(120) == 0, Path("output.txt").read_text()
    rows = read_csv(log_file)
    assert [row["path"] for row in rows] == files and rows[: len(first_rows)] == first_rows
    assert Path("log/report.html").is_file()


@pytest.mark.slow
def test_each_response_has_one_row_after_sigkill_and_sigterm(
    export_file, image_file, environment_without_torch, tmp_path
):
    image, numbers, responses = image_file.read_bytes(), itertools.count(), {}

    def post_until_refused(server):
        with suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            while True:
                name = str(next(numbers))
                responses[name] = server.post_image(image, name=name).json()

    def stop_under_load(signal_number):
        with (
            ThreadPoolExecutor(4) as executor,
            start_server(tmp_path, export_file, env=environment_without_torch) as server,
        ):
            headers = {"Origin": "http://localhost"}
            assert server.session.post(f"{server.url}/predict", image, headers=headers).status_code == 403
            response_count = len(responses)
            futures = [executor.submit(post_until_refused, server) for _ in range(4)]
            wait_until(lambda: len(responses) > response_count + 20, server.process)
            server.process.send_signal(signal_number)
            assert [future.result() for future in futures] == [None] * 4
            return server.process.wait(60)

    assert stop_under_load(signal.SIGKILL) == -signal.SIGKILL
    second_start = next(numbers)
    assert stop_under_load(signal.SIGTERM) == 0
    names = [row["path"] for row in read_csv("log/predictions.csv")]
    assert len(set(names)) == len(names) and set(names) >= responses.keys()
    assert all(name in responses for name in names if int(name) > second_start)  # SIGTERM drops no accepted request
    expected_score = load(export_file).predict(image).score
    assert all(response["score"] == pytest.approx(expected_score, abs=1e-3) for response in responses.values())
