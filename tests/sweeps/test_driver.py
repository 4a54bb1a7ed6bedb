import os
import signal
from pathlib import Path

import psutil
import pytest

from distill import Run, make_config, train
from distill.runs import read_json_lines
from sweeps.calls import list_calls
from sweeps.state import DATA_HASHES_KEY, SweepState
from tests.browser import open_page
from tests.support import (
    TINY_SETTINGS,
    count_logged_steps,
    make_flags,
    make_test_config,
    read_csv,
    run_process,
    start_process,
    wait_until,
)
from tests.sweeps.support import SWEEP_COMMAND, make_plan, read_trials, run_sweep_command, write_study

LOOPBACK_HEX = "0100007F"


def make_command(study_text, arch, data, settings=None):
    return [*SWEEP_COMMAND, write_study(study_text), *make_flags(arch, data, settings), "--out", "out"]


def read_finished_trials():
    return {name: trial for name, trial in read_trials("out").items() if trial["status"] == "finished"}


def get_log_times(trial_names):
    return {name: Path(f"out/trials/{name}/run-1/log.jsonl").stat().st_mtime_ns for name in trial_names}


def list_process_tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def list_listening_addresses(processes):
    """Read /proc, because the sweep has its own network namespace."""
    descriptors = [link for process in processes for link in Path(f"/proc/{process.pid}/fd").glob("*")]
    sockets = {link.readlink().name for link in descriptors if link.exists()}
    tables = [Path(f"/proc/{processes[0].pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sweep_survives_sigkill_and_a_diverged_trial(dataset_directory, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "5")  # orphaned workers would wait for 60 s
    study_text = "space: {optim.lr: [1.0e-4, 3.0e-4, 1.0e+30]}\nfinalists: 1\nfinal_seeds: 2"
    command = make_command(study_text, "mmr", dataset_directory, {"train.steps": 10, "train.checkpoint_every": 2})
    process = start_process(*command)
    wait_until(read_finished_trials, process)
    processes = list_process_tree(process)
    addresses = list_listening_addresses(processes)
    process.kill()
    process.wait()
    assert addresses and all(address.endswith(LOOPBACK_HEX) for address in addresses)
    wait_until(lambda: not any(map(is_alive, processes)), seconds=90)
    finished_trials = read_finished_trials()
    log_times = get_log_times(finished_trials)

    lines = run_process(*command).splitlines()
    assert lines[0].startswith("Sweeping into") and lines[1].startswith("trial") and lines[-1].startswith("Report:")
    assert any(line.startswith("The winner is") for line in lines)
    assert not [line for line in lines if "warn" in line.lower()]
    assert finished_trials.items() <= read_trials("out").items()
    assert get_log_times(finished_trials) == log_times
    rows = read_csv("out/trials.csv")
    assert [row["status"] for row in rows] == ["finished"] * 3 + ["failed"]
    assert rows[0]["seeds"] == "2" and make_config(file="out/best.yaml").optim.lr == float(rows[0]["optim.lr"])

    error = rows[-1]["error"]
    assert "diverged" in error and "safetensors" not in error
    assert Run(Path("out/trials", rows[-1]["trial"], "run-1")).state["error"] == error

    run_directories = list(Path("out").glob("trials/*/run-1"))
    wandb_ids = [{path.name for path in directory.glob("wandb/offline-run-*/*.wandb")} for directory in run_directories]
    assert all(len(ids) == 1 for ids in wandb_ids) and len(set.union(*wandb_ids)) == len(run_directories)
    assert list(Path("out").rglob("*.safetensors")) == [Path("out/winner/model.safetensors")]
    assert list(Path("out").rglob("metrics.json")) == [Path("out/winner/metrics.json")]
    with open_page("out/report.html") as page:
        assert "001 (paper)" in page.inner_text("body")
    assert run_sweep_command(*command[len(SWEEP_COMMAND) :], "--set", "train.steps=11") == 1
    assert "train.steps (was 10, now 11)" in capsys.readouterr().err


def test_new_runs_of_a_format_1_sweep_keep_its_data_hash_and_tile_grid(dataset_directory):
    plan = make_plan(
        "base: {arch: fast}\nspace: {score.sigma: [1]}\nseeds: 2",
        TINY_SETTINGS | {"data.source": str(dataset_directory)},
    )
    (data_hash,) = plan.prepare_data([])
    state = SweepState(Path("out"), {DATA_HASHES_KEY: [data_hash]})
    trial = state.add_trial({}, seed_count=2)
    assert [call.config.image.tiles for call in list_calls(plan, state, trial)] == [None, None]

    state.update_content(format=1)
    Run(Path("out/trials/001/run-1")).update_state(data_hash=data_hash)  # a stored run keeps its own config
    calls = list_calls(plan, state, trial)
    assert [(call.data_hash, call.config.image.tiles) for call in calls] == [(data_hash, None), (data_hash, (1, 1))]


@pytest.mark.extended
def test_two_process_trial_matches_a_single_process_run(dataset_directory):
    study_text = "include: [{optim.lr: 1.0e-4}]\nfinalists: 0\nresources: {processes: 2}"
    run_process(*make_command(study_text, "mst", dataset_directory))
    trial_run = Run(Path("out/trials/002/run-1"))
    single_run = train(make_test_config("mst", dataset_directory, {"optim.lr": 1e-4}), quiet=True)
    actual, expected = ([row["loss"] for row in read_json_lines(run.log_file)] for run in (trial_run, single_run))
    assert actual == pytest.approx(expected, abs=1e-3)
    assert trial_run.state["processes"] == 2 and Run(Path("out/winner")).is_finished


@pytest.mark.extended
def test_sweep_saves_when_every_process_gets_sigterm_and_then_resumes_with_asha(dataset_directory):
    study_text = "space: {optim.lr: [1.0e-8, 2.0e-8, 3.0e-8]}\nasha: true\nfinalists: 0"
    on_one_cpu = "taskset", "--cpu-list", min(os.sched_getaffinity(0))  # so trials run in order
    command = [*on_one_cpu, *make_command(study_text, "rd", dataset_directory, {"train.steps": 100})]
    process = start_process(*command)
    wait_until(lambda: read_trials("out").get("001", {}).get("curve"), process)
    for member in list_process_tree(process):
        member.send_signal(signal.SIGTERM)
    assert "stopped and saved" in process.communicate(timeout=90)[0] and process.returncode == 75
    run = Run(Path("out/trials/001/run-1"))
    (checkpoint,) = run.checkpoint_directory.iterdir()
    assert checkpoint.name == f"step-{count_logged_steps(run.directory):09d}.safetensors"
    assert read_trials("out")["001"]["status"] == "waiting"

    run_process(*command)
    assert [row["step"] for row in read_json_lines(run.log_file)] == list(range(1, 101))
    rows = [(row["status"], row["steps"]) for row in read_csv("out/trials.csv")]
    assert rows == [("finished", "100")] + [("stopped", "20")] * 3


@pytest.mark.extended
def test_sweep_fails_if_every_trial_fails(dataset_directory):
    command = make_command("include: [{model.mask_ratio: 0.5}]", "mmr", dataset_directory, {"optim.lr": 1e30})
    assert "No trial finished; 2 failed" in run_process(*command, status=1)
