"""The log of `predict`: its columns, videos, skipped files, and continuing after an interruption."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import cv2
import pytest

from distill import load
from distill.deployment.production.file_scorer import FileScorer, PredictOptions
from distill.deployment.production.table import Table
from shards.images import decode_image
from tests.distill.deployment.production.support import save_with_calibration
from tests.permissions import drop_root_privileges
from tests.support import read_csv, run_cli


@pytest.fixture
def photos(dataset_directory):
    return sorted(Path(shutil.copytree(dataset_directory / "test/stain", "photos")).iterdir())


def write_video(path, files, codec="FFV1"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 2, (96, 96))
    for file in files:
        writer.write(cv2.imread(str(file)))
    writer.release()
    return Path(path)


@contextmanager
def interrupt_before_row(monkeypatch, row_index):
    append_rows = Table.append

    def append_or_interrupt(table, rows):
        if table.path.stem == "predictions" and len(list(table.read())) == row_index:
            raise KeyboardInterrupt
        append_rows(table, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Table, "append", append_or_interrupt)
        yield


def test_csv_and_json_lines_trace_each_verdict(trained_run, photos):
    started_at, detector = datetime.now(UTC), load(trained_run.directory)
    for log_format in ("csv", "jsonl"):
        assert run_cli("predict", trained_run.directory, "photos", "--out", log_format, "--log-format", log_format) == 0
    json_rows = [json.loads(line) for line in Path("jsonl/predictions.jsonl").read_text().splitlines()]
    for file, row, json_row in zip(photos, read_csv("csv/predictions.csv"), json_rows, strict=True):
        assert list(row)[:4] == ["path", "score", "verdict", "warnings"]
        assert (row["path"], row["sha256"]) == (str(file), hashlib.sha256(file.read_bytes()).hexdigest())
        assert (row["model_id"], row["calibration_id"]) == (detector.model_id, detector.calibration_id)
        assert started_at < datetime.fromisoformat(row["time"]) < datetime.now(UTC)
        assert datetime.fromisoformat(row["file_time"]).timestamp() == pytest.approx(file.stat().st_mtime, abs=1e-3)
        assert json_row["threshold"] == detector.threshold
        json_row["time"] = row["time"]
        assert {column: "" if value is None else str(value) for column, value in json_row.items()} == row
    assert photos[0].name in Path("csv/report.html").read_text()


def test_skipped_files_are_named(trained_run, photos, capsys):
    skipped_paths = ["photos/.hidden.png", "photos/frame.raw", "photos/no-suffix"]
    for path in skipped_paths:
        shutil.copy(photos[0], path)
    Path("photos/dead-link").symlink_to("absent")
    assert run_cli("predict", trained_run.directory, "photos", "--out", "output") == 1
    assert [row["path"] for row in read_csv("output/skipped.csv")] == skipped_paths
    error_output = capsys.readouterr().err
    assert "Skipped photos/.hidden.png: hidden" in error_output and "frame.raw, photos/no-suffix: not" in error_output
    assert [row["path"] for row in read_csv("output/predictions.csv")] == [*map(str, photos), "photos/dead-link"]


def test_unreadable_directory_gets_an_error_row_and_a_file_counts_once(trained_run, photos):
    shutil.copy(trained_run.model_file, "model.safetensors")
    assert run_cli("predict", "model.safetensors", "photos", photos[0].absolute(), "--out", "first") == 0
    assert len(read_csv("first/predictions.csv")) == len(photos)
    Path("photos/private").mkdir(0o000)
    with drop_root_privileges():
        assert run_cli("predict", "model.safetensors", "photos", "--out", "second") == 1
    row = read_csv("second/predictions.csv")[-1]
    assert (row["path"], row["verdict"], row["warnings"]) == ("photos/private", "error", "Permission denied.")


def test_frames_of_a_lossless_video_score_like_its_images(trained_run, photos):
    video = write_video("video.avi", photos).rename("photos/line %03d é.AVI")
    assert run_cli("predict", trained_run.directory, "photos", "--out", "output", "--overlays") == 0
    rows = read_csv("output/predictions.csv")
    for index, (image_row, row) in enumerate(zip(rows[:4], rows[4:], strict=True)):
        assert (row["path"], row["frame"]) == (f"{video}#frame={index}", str(index))
        assert float(row["video_seconds"]) == index / 2
        assert float(row["score"]) == pytest.approx(float(image_row["score"]), abs=1e-3)
        assert row["sha256"] == hashlib.sha256(video.read_bytes()).hexdigest()
        assert decode_image(Path(f"output/overlays/{video.name}/{index:06d}.png")).shape == (96, 96, 3)


def test_unusable_videos_get_error_rows(trained_run, photos):
    truncated_videos = [write_video(name, photos * 2) for name in ("cut.avi", "cut.mkv")]
    for video in [*truncated_videos, write_video("cut.mp4", photos, "mp4v")]:
        video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    Path("playlist.avi").write_text("ffconcat version 1.0\nfile cut.avi\n")
    names = ["cut.avi", "cut.mkv", "cut.mp4", "playlist.avi", "absent.mp4"]
    assert run_cli("predict", trained_run.directory, *names, "--out", "output") == 1
    rows = read_csv("output/predictions.csv")
    errors = {row["path"]: row["warnings"] for row in rows if row["verdict"] == "error"}
    assert list(errors) == names and errors["playlist.avi"].startswith("not an MP4")
    for video in truncated_videos:
        frame_count = sum(row["path"].startswith(f"{video}#") for row in rows)
        assert frame_count > 0 and errors[str(video)].startswith(f"only {frame_count} of 8 frames")


@pytest.mark.parametrize("row_index", [2, 6], ids=["image", "video"])
def test_interrupted_predict_continues_without_a_repeated_row_or_box(trained_run, photos, monkeypatch, row_index):
    write_video("photos/video.avi", photos)
    save_with_calibration(trained_run.model_file, "strict.safetensors", threshold=-1e6)  # one box for each frame
    command = "predict", "strict.safetensors", "photos", "--out", "output", "--boxes"
    with interrupt_before_row(monkeypatch, row_index):
        assert run_cli(*command) == 130
    first_rows = read_csv("output/predictions.csv")
    assert len(first_rows) == row_index and len(read_csv("output/boxes.csv")) == row_index + 1
    assert run_cli(*command) == 0
    rows = read_csv("output/predictions.csv")
    assert rows[:row_index] == first_rows
    assert [row["path"] for row in rows] == [*map(str, photos), *(f"photos/video.avi#frame={i}" for i in range(4))]
    assert [(box["path"], box["time"]) for box in read_csv("output/boxes.csv")] == [
        (r["path"], r["time"]) for r in rows
    ]


def test_restart_keeps_the_boxes_of_a_rotated_log(trained_run, photos):
    save_with_calibration(trained_run.model_file, "strict.safetensors", threshold=-1e6)
    detector, directory, options = load("strict.safetensors"), Path("output"), PredictOptions(boxes=True)
    directory.mkdir()

    def restart_and_score(*files):
        scorer = FileScorer(detector, Path("strict.safetensors"), photos, directory, options, Path.cwd())
        for frame, result in scorer.score_files(map(str, files)):
            scorer.write_result(frame, result)

    restart_and_score(*photos[:2])
    (directory / "predictions.csv").rename(directory / "rotated.csv")
    restart_and_score("absent.png")  # starts without a log, and writes a row without a box
    restart_and_score()
    assert [box["path"] for box in read_csv("output/boxes.csv")] == list(map(str, photos[:2]))


@pytest.mark.slow
def test_interrupted_output_of_another_calibration_is_archived(trained_run, photos, monkeypatch):
    calibration_id = save_with_calibration(trained_run.model_file, "other.safetensors", threshold=1e6)
    with interrupt_before_row(monkeypatch, 2):
        assert run_cli("predict", trained_run.directory, "photos", "--out", "output") == 130
    assert run_cli("predict", "other.safetensors", "photos", "--out", "output") == 0
    assert [row["calibration_id"] for row in read_csv("output/predictions.csv")] == [calibration_id] * 4
    assert len(read_csv("output/interrupted-001/predictions.csv")) == 2
