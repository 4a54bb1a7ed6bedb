import hashlib
import http.client
import json
import shutil
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from distill import load
from shards.files import atomic_write
from shards.images import encode_png
from tests.distill.deployment.production.support import save_with_calibration, start_server
from tests.support import get_error_message, read_csv, wait_until

TOKEN = "0123456789abcdef"
MAX_QUEUE_SIZE = 12


@pytest.fixture(scope="module")
def server(tmp_path_factory, trained_run):
    """Serves the link `latest`. A test that changes the model restores it."""
    directory = tmp_path_factory.mktemp("server")
    (directory / "latest").symlink_to(trained_run.directory)
    (directory / "token.txt").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    flags = "--token-file", directory / "token.txt", "--max-body-mb", 1, "--max-queue", MAX_QUEUE_SIZE
    with start_server(directory, directory / "latest", *flags) as server:
        server.session.headers["Authorization"] = f"Bearer {TOKEN}"
        yield server


@pytest.fixture(scope="module")
def detector(trained_run):
    return load(trained_run.directory)


@pytest.fixture(scope="module")
def images(dataset_directory):
    return [path.read_bytes() for path in sorted(dataset_directory.glob("test/*/*.png"))]


@contextmanager
def start_upload(server, content_length):
    """Yield a connection that has sent the headers of a request, but not its body."""
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.putrequest("POST", "/predict")
        connection.putheader("Authorization", f"Bearer {TOKEN}")
        connection.putheader("Content-Length", str(content_length))
        connection.endheaders()
        yield connection


def point_link(link, target):
    with atomic_write(link) as temporary:
        temporary.symlink_to(Path(target).absolute())


def test_concurrent_requests_are_batched_and_each_gets_its_own_result_and_row(server, detector, images):
    batch_count = server.get_metric("distill_batch_size_count")
    with ThreadPoolExecutor(10) as executor:
        responses = list(executor.map(lambda index: server.post_image(images[index], name=f"=part {index}"), range(12)))
    rows = {row["path"]: row for row in read_csv(server.log_file)}
    for index, (response, expected) in enumerate(zip(responses, detector.predict_many(images), strict=True)):
        content, row = response.json(), rows[f"./=part {index}"]
        assert response.status_code == 200 and content["score"] == pytest.approx(expected.score, abs=1e-3)
        assert (content["verdict"], content["threshold"]) == (expected.verdict, detector.threshold)
        assert content["boxes"] == [pytest.approx(asdict(box), abs=1.01) for box in expected.boxes]
        assert (content["model_id"], content["calibration_id"]) == (detector.model_id, detector.calibration_id)
        assert content["sha256"] == hashlib.sha256(images[index]).hexdigest()
        for column in ("score", "threshold", "verdict", "time", "sha256", "model_id", "calibration_id"):
            assert row[column] == str(content[column]) != ""
    assert {response.json()["verdict"] for response in responses} == {"good", "defect"}
    assert server.get_metric("distill_batch_size_count") - batch_count < len(images)
    assert server.get_metric("distill_predictions_total") == len(read_csv(server.log_file))


def test_unreadable_image_gets_422_and_an_error_row(server, images):
    for body, cause in [(b"", "not a PNG"), (b"text", "not a PNG"), (images[0][:500], "unusable image")]:
        response = server.post_image(body)
        assert (response.status_code, response.json()["verdict"], response.json()["score"]) == (422, "error", None)
        row = read_csv(server.log_file)[-1]
        assert cause in response.json()["error"] and row["warnings"].startswith(cause) and row["verdict"] == "error"


def test_blank_frame_is_rejected_and_counted(server):
    fault_count = server.get_metric("distill_input_faults_total", fault="blank")
    content = server.post_image(encode_png(np.zeros((96, 96), np.uint8))).json()
    assert (content["verdict"], content["input_faults"]) == ("defect", ["blank"])
    assert read_csv(server.log_file)[-1]["warnings"] == content["warnings"][0]
    assert server.get_metric("distill_input_faults_total", fault="blank") == fault_count + 1


def test_malformed_requests_name_the_cause(server, images):
    response = server.session.post(f"{server.url}/predict", files={"file": images[0]})
    assert response.status_code == 415 and "--data-binary" in response.json()["error"]
    assert server.post_image(images[0], categroy="nut").status_code == 400
    for path in ("docs", "redoc", "openapi.json"):
        assert server.session.get(f"{server.url}/{path}").status_code == 404


def test_large_body_gets_413_before_it_is_sent(server, images):
    with start_upload(server, 1_000_001) as connection:
        response = connection.getresponse()
        assert response.status == 413 and "1 MB" in json.load(response)["error"]
    assert server.post_image(bytes(1_000_000)).status_code == 422
    assert server.post_image(iter([bytes(600_000)] * 2)).status_code == 413  # chunked
    # urllib sends `Connection: close`, and reads the response only after the whole body.
    request = urllib.request.Request(f"{server.url}/predict", bytes(20_000_000), dict(server.session.headers))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert server.post_image(images[0]).status_code == 200


def test_full_queue_gets_503_and_recovers(server, images):
    with ExitStack() as stack:
        connections = [stack.enter_context(start_upload(server, len(images[0]))) for _ in range(MAX_QUEUE_SIZE)]
        wait_until(lambda: server.get_metric("distill_pending_requests") == MAX_QUEUE_SIZE)
        response = server.post_image(images[0])
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.get_health()["status"] == "ok"
        connections[0].send(images[0])
        assert connections[0].getresponse().status == 200
    wait_until(lambda: server.get_metric("distill_pending_requests") == 0)  # the other clients disconnected
    assert server.post_image(images[0]).status_code == 200


@pytest.mark.parametrize("authorization", [None, f"Bearer {TOKEN}0", "Bearer é", f"Basic {TOKEN}"])
def test_token_is_required(server, images, authorization):
    headers = {"Authorization": authorization}
    assert server.session.post(f"{server.url}/predict", images[0], headers=headers).status_code == 401
    assert server.session.get(f"{server.url}/metrics", headers=headers).status_code == 401
    assert server.session.get(f"{server.url}/health", headers=headers).json() == {"status": "ok"}


def test_no_verdict_is_returned_without_a_row(server, images):
    rotated_file = server.log_file.rename(server.directory / "rotated.csv")
    server.log_file.mkdir()
    response = server.post_image(images[0])
    assert (response.status_code, response.json()["verdict"]) == (500, "error")
    assert server.session.get(f"{server.url}/health").status_code == 503
    assert "log could not be written" in server.get_health()["error"]
    server.log_file.rmdir()
    assert server.post_image(images[0], name="after rotation").status_code == 200
    assert [row["path"] for row in read_csv(server.log_file)] == ["after rotation"]
    assert server.get_health()["status"] == "ok"
    with server.log_file.open() as new_log, rotated_file.open("a") as old_log:
        old_log.writelines(list(new_log)[1:])
    rotated_file.replace(server.log_file)


def test_model_switches_under_load_and_a_damaged_model_is_not_used(server, trained_run, detector, images):
    link, responses, stop_event = server.directory / "latest", [], threading.Event()
    model_file = Path("run/model.safetensors")

    def post_until_stopped():
        while not stop_event.wait(0.05):
            responses.append(server.post_image(images[0], name="switch"))

    def wait_for_calibration(calibration_id):
        wait_until(lambda: responses and responses[-1].json()["calibration_id"] == calibration_id, server.process)

    strict_id = save_with_calibration(trained_run.model_file, model_file, threshold=-1e6)
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(post_until_stopped) for _ in range(3)]
        try:
            wait_for_calibration(detector.calibration_id)
            point_link(link, "run")
            wait_for_calibration(strict_id)
            model_file.write_bytes(trained_run.model_file.read_bytes()[:-1000] + bytes(999) + b"x")
            wait_until(lambda: stop_event.wait(0.05) or server.get_health()["reload_error"])
            assert "damaged" in server.get_health()["reload_error"] and server.get_metric("distill_reload_error") == 1
            assert server.post_image(images[0]).json()["calibration_id"] == strict_id
            shutil.copyfile(trained_run.model_file, model_file)  # as `distill calibrate` does, in the same run
            wait_for_calibration(detector.calibration_id)
        finally:
            stop_event.set()
    assert [future.result() for future in futures] == [None] * 3
    assert {response.status_code for response in responses} == {200}
    results = [response.json() for response in responses]
    assert {(result["calibration_id"], result["threshold"], result["verdict"]) for result in results} == {
        (detector.calibration_id, detector.threshold, "good"),
        (strict_id, -1e6, "defect"),
    }
    assert [result["score"] for result in results] == pytest.approx([results[0]["score"]] * len(results), abs=1e-3)
    assert sum(row["path"] == "switch" for row in read_csv(server.log_file)) == len(responses)
    assert server.get_health()["reload_error"] is None and server.get_metric("distill_model_switches_total") == 2


def test_startup_errors_name_the_cause(server, trained_run, capsys, monkeypatch):
    command = "serve", trained_run.directory, "--port"
    assert "already in use" in get_error_message(capsys, *command, server.url.rpartition(":")[2])
    assert "another process" in get_error_message(capsys, *command, 0, "--out", server.directory / "log")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("the server must not listen"))
    assert "requires a token" in get_error_message(capsys, *command, 0, "--host", "0.0.0.0")
    monkeypatch.setenv("DISTILL_TOKEN", "")
    assert "16 or more" in get_error_message(capsys, *command, 0, "--host", "0.0.0.0")
