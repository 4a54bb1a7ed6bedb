import json
import shutil
import socket
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from distill import load
from distill.runs import Run, read_json_lines
from shards.images import decode_image
from tests.distill.training.support import read_losses
from tests.support import (
    BIN_DIRECTORY,
    make_flags,
    read_csv,
    run_process,
)

BLOCK_BYTES, HEADER_BYTES = 32768, 7
FULL_RECORD, LAST_FRAGMENT = 1, 4


def read_wandb_records(run_directory):
    """Yield the records of an offline W&B run, which is a file in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(run_directory).glob("wandb/offline-run-*/*.wandb")
    content, offset, message = file.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(content):
        if 0 < (padding := -offset % BLOCK_BYTES) < HEADER_BYTES:
            offset += padding
            continue
        length, fragment_type = struct.unpack_from("<HB", content, offset + 4)
        offset += HEADER_BYTES + length
        message += content[offset - length : offset]
        if fragment_type in (FULL_RECORD, LAST_FRAGMENT):
            yield Record.FromString(message)
            message = b""


def list_logged_media(run_directory, pattern):
    return sorted(Path(run_directory).glob(f"wandb/offline-run-*/files/media/{pattern}"))


def read_logged_table(run_directory, name):
    (file,) = list_logged_media(run_directory, f"table/test/{name}_*.table.json")
    table = json.loads(file.read_text())
    return [dict(zip(table["columns"], row)) for row in table["data"]]


def get_values(items):
    return [(item.key or item.nested_key[0], json.loads(item.value_json)) for item in items]


def test_a_run_logs_offline_and_without_images_by_default(dataset_directory, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(Path.cwd()))
    Path("settings").write_text("[default]\nproject = washers\n")
    flags = *make_flags("rd", dataset_directory, {"train.validate_at": [1.0]}), "--out", "run"
    run_process(BIN_DIRECTORY / "distill", "train", *flags)
    records, run = list(read_wandb_records("run")), Run(Path("run"))
    (run_record,) = [record.run for record in records if record.HasField("run")]
    assert (run_record.project, run_record.job_type, list(run_record.tags)) == ("washers", "train", ["rd"])
    assert "optim" in [item.key for item in run_record.config.update]
    history = get_values(item for record in records for item in record.history.item)
    assert [value for key, value in history if key == "loss"] == read_losses("run")
    summary = dict(get_values(item for record in records for item in record.summary.update))
    assert summary["test/aupro"] == run.metrics["test"]["aupro"] and None not in summary.values()
    assert summary["val/image_auroc"] == read_json_lines(run.validation_file)[-1]["image_auroc"]
    assert summary["val/synthetic"] is True

    logged = [(row["label"], row["score"], row["verdict"]) for row in read_logged_table("run", "predictions")]
    expected = [(row["label"], float(row["score"]), row["verdict"]) for row in read_csv("run/predictions.csv")]
    assert sorted(logged) == sorted(expected)
    fpr, tpr = zip(*((row["fpr"], row["tpr"]) for row in read_logged_table("run", "roc_table")))
    assert np.trapezoid(tpr, fpr) == pytest.approx(run.metrics["test"]["image_auroc"])
    last_point = read_logged_table("run", "pr_table")[-1]
    assert (last_point["recall"], last_point["precision"]) == pytest.approx((1, 8 / 12))

    assert list_logged_media("run", "images") == []
    assert [record for record in records if record.artifact.type == "model"] == []
    assert not any(b"000.png" in file.read_bytes() for file in Path("run/wandb").rglob("*") if file.is_file())


@pytest.mark.parametrize("key", ["", pytest.param("0" * 40, marks=pytest.mark.slow)], ids=["no key", "no server"])
def test_online_mode_falls_back_to_offline_without_a_prompt(dataset_directory, monkeypatch, key):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", key)
        monkeypatch.delenv("WANDB_DATA_DIR")
        output = run_process(
            BIN_DIRECTORY / "distill",
            "train",
            *make_flags("rd", dataset_directory),
            "--wandb",
            "online",
            "--set=wandb.log_images=true",
            "--set=wandb.log_model=true",
            "--set=wandb.name=lr=0.1",
            "--set=wandb.job_type=trial",
            "--set=wandb.tags=[night]",
            "--wandb-project=gaskets",
            "--out",
            "run",
        )
    assert "logs offline" in output and list(Path("run/wandb").glob("offline-run-*"))
    records = list(read_wandb_records("run"))
    (run,) = [record.run for record in records if record.HasField("run")]
    assert (run.project, run.display_name, run.job_type, *run.tags) == ("gaskets", "lr=0.1", "trial", "night", "rd")
    assert decode_image(list_logged_media("run", "images/heat_maps_*.png")[0]).shape == (96, 96, 3)
    logged_masks = {decode_image(file).tobytes() for file in list_logged_media("run", "images/mask/*.png")}
    true_masks = {(decode_image(file) > 0).tobytes() for file in dataset_directory.glob("ground_truth/*/*.png")}
    assert len(logged_masks & true_masks) >= 4
    logged_names = {row["path"] for row in read_logged_table("run", "predictions")}
    assert logged_names == {row["path"] for row in read_csv("run/predictions.csv")}

    (artifact,) = [record.artifact for record in records if record.artifact.type == "model"]
    (entry,) = artifact.manifest.contents
    assert Path(entry.local_path).is_relative_to(Path("run").resolve())
    shutil.copy(entry.local_path, entry.path)
    image = dataset_directory / "test/stain/000.png"
    assert load(entry.path).predict(image).score == load("run").predict(image).score
    assert b"train/good" not in Path(entry.path).read_bytes()


@pytest.mark.slow
def test_a_table_is_logged_as_a_run_of_its_own():
    program = """
from pathlib import Path
from distill import make_config
from distill.training.wandb_logger import log_table
config = make_config({"wandb.mode": "offline", "wandb.job_type": "leaderboard"})
rows = [["001", "auto"], ["002", 2]]
log_table(config, Path.cwd(), "abc", "test/trials", ["trial", "tiles"], rows, {"winner": "002"})
"""
    run_process(sys.executable, "-c", program)
    assert read_logged_table(".", "trials") == [{"trial": "001", "tiles": "auto"}, {"trial": "002", "tiles": 2}]
    records = list(read_wandb_records("."))
    assert [(r.run.run_id, r.run.job_type) for r in records if r.HasField("run")] == [("abc", "leaderboard")]
    assert ("winner", "002") in get_values(item for record in records for item in record.summary.update)
