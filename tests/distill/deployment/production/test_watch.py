"""`predict --watch` in this process. A scenario is a generator, which advances while the watcher sleeps."""

import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from distill.deployment import watch
from tests.distill.deployment.production.support import save_with_calibration
from tests.support import get_error_message, read_csv, run_cli

LOG_FILE = "runs/watch-camera/predictions.csv"


@pytest.fixture
def images(dataset_directory):
    Path("camera").mkdir()
    return [path.read_bytes() for path in sorted(dataset_directory.glob("test/stain/*.png"))]


@pytest.fixture
def run_scenario(trained_run, monkeypatch):
    """The scenario yields the seconds that pass on a simulated clock. At its end, the watcher gets SIGINT."""

    def run(scenario, model=trained_run.directory, directory="camera", *flags):
        clock = SimpleNamespace(now=0.0, resume_at=0.0)

        def advance_clock(seconds):
            clock.now += seconds
            if clock.now >= clock.resume_at:
                if (duration := next(scenario, None)) is None:
                    signal.raise_signal(signal.SIGINT)
                else:
                    clock.resume_at = clock.now + duration

        monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=advance_clock))
        assert run_cli("predict", model, directory, "--watch", *flags) == 0

    return run


def list_logged_names():
    return [Path(row["path"]).name for row in read_csv(LOG_FILE)] if Path(LOG_FILE).exists() else []


def test_watch_waits_for_incomplete_files(run_scenario, images, capsys):
    def write_files():
        Path("camera/slow.png").write_bytes(images[0][:500])
        Path("camera/unterminated.png").write_bytes(images[0][:-4])
        Path("camera/damaged.png").write_bytes(images[0][:500])
        Path("camera/whole.png").write_bytes(images[0])
        Path("camera/renamed.tmp").write_bytes(images[1])
        yield 8
        assert list_logged_names() == ["whole.png"]
        Path("camera/slow.png").write_bytes(images[0])
        Path("camera/unterminated.png").write_bytes(images[0])
        Path("camera/renamed.tmp").rename("camera/renamed.png")
        yield 5

    run_scenario(write_files())
    rows = {Path(row["path"]).stem: row for row in read_csv(LOG_FILE)}
    assert list_logged_names() == ["whole.png", "renamed.png", "slow.png", "unterminated.png", "damaged.png"]
    assert rows["slow"]["sha256"] == rows["whole"]["sha256"] and rows["slow"]["verdict"] == rows["whole"]["verdict"]
    assert rows["damaged"]["verdict"] == "error"
    assert capsys.readouterr().err.count("Skipped camera/renamed.tmp") == 1
    assert "renamed.png" in Path("runs/watch-camera/report.html").read_text()


def test_restart_scores_only_new_content(run_scenario, trained_run, images, monkeypatch, tmp_path):
    for name in ("same", "touched", "replaced"):
        Path(f"camera/{name}.png").write_bytes(images[0])
    run_scenario(iter([2]))
    first_rows = read_csv(LOG_FILE)
    os.utime("camera/touched.png", (1, 1))
    Path("camera/replaced.png").write_bytes(images[1])
    Path("camera/new.png").write_bytes(images[0])
    monkeypatch.chdir("camera")
    run_scenario(iter([2]), trained_run.directory, ".", "--out", "../runs/watch-camera")
    monkeypatch.chdir(tmp_path)
    assert read_csv(LOG_FILE)[:3] == first_rows and list_logged_names()[3:] == ["new.png", "replaced.png"]


def test_disconnected_directory_is_not_scored_again(run_scenario, images, capsys):
    def disconnect_directory():
        Path("camera/first.png").write_bytes(images[0])
        yield 2
        Path("camera").rename("offline")
        yield 2
        Path("offline").rename("camera")
        Path("camera/second.png").write_bytes(images[1])
        yield 2

    run_scenario(disconnect_directory())
    assert list_logged_names() == ["first.png", "second.png"]
    assert capsys.readouterr().err.count("camera: no longer exists") == 1


@pytest.mark.slow
def test_watch_follows_a_new_calibration(run_scenario, trained_run, images, capsys):
    model_file = shutil.copy(trained_run.model_file, "model.safetensors")

    def recalibrate():
        Path("camera/first.png").write_bytes(images[0])
        yield 2
        save_with_calibration(trained_run.model_file, model_file, threshold=1e6)
        while "Switched to" not in capsys.readouterr().out:
            yield 1
        Path("camera/second.png").write_bytes(images[0])
        yield 2

    run_scenario(recalibrate(), model_file)
    first_row, second_row = read_csv(LOG_FILE)
    assert float(first_row["threshold"]) < float(second_row["threshold"]) == 1e6
    assert first_row["calibration_id"] != second_row["calibration_id"]


def test_other_commands_do_not_replace_the_log(run_scenario, trained_run, images, capsys):
    Path("camera/part.png").write_bytes(images[0])
    run_scenario(iter([2]))
    command = "predict", trained_run.directory, "camera"
    assert "other files" in get_error_message(capsys, *command, "--out", "runs/watch-camera")
    assert "--log-format csv" in get_error_message(capsys, *command, "--watch", "--log-format", "jsonl")
    assert "inside the output" in get_error_message(capsys, *command, "--watch", "--out", ".")
    assert "not a directory" in get_error_message(capsys, *command, "camera/part.png", "--watch")
    assert list_logged_names() == ["part.png"]
