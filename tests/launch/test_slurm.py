"""Training, array and sweep jobs on a SLURM cluster without GPUs."""

import csv
import itertools
import os
import shlex
import shutil
from pathlib import Path

import pytest

from distill import Run
from distill.runs import read_json_lines
from tests.launch.support import LAUNCH_DIRECTORY, format_flags, needs_slurm, replace_training_process, run_on_cluster
from tests.support import ROOT, read_csv, run_cli

pytestmark = [pytest.mark.slow, needs_slurm]


def test_two_node_job_is_signaled_requeues_resumes_and_finishes(dataset_directory):
    _, log = run_on_cluster(f"""
        job=$(sbatch --parsable --nodes=2 {LAUNCH_DIRECTORY}/train.sbatch {format_flags(dataset_directory, 60)})
        wait_until "has_logged_steps runs/job-$job 3"
        scancel --batch --signal=USR1 $job
        wait_until "is_pending $job"
        wait_until is_queue_empty
    """)
    assert "on 2 x cpu" in log and "Requeueing (restart 1" in log and "Resuming after step" in log
    run = Run(Path("runs/job-1"))
    assert run.is_finished and [row["step"] for row in read_json_lines(run.log_file)] == list(range(1, 61))


def test_scancel_and_the_restart_limit_end_jobs_that_share_nodes(dataset_directory):
    flags = format_flags(dataset_directory, 9000)
    _, log = run_on_cluster(f"""
        submit() {{ sbatch --parsable --nodes=2 --mem=2G {LAUNCH_DIRECTORY}/train.sbatch {flags}; }}
        canceled=$(submit)
        limited=$(DISTILL_MAX_RESTARTS=0 submit)
        wait_until "has_logged_steps runs/job-$canceled 2 && has_logged_steps runs/job-$limited 2"
        scancel $canceled
        scancel --batch --signal=USR1 $limited
        wait_until is_queue_empty
    """)
    assert "Requeueing" not in log and "DISTILL_MAX_RESTARTS=0 is reached" in log
    assert all(list(Path(f"runs/job-{job}/checkpoints").iterdir()) for job in (1, 2))


def test_array_tasks_cover_every_model_category_and_seed():
    _, log = run_on_cluster(
        f"""
        ARCHS="rd mst" CATEGORIES="a b" SEEDS="0 1" OUT=table sbatch --array=0-7 {LAUNCH_DIRECTORY}/array.sbatch
        wait_until is_queue_empty
        """,
        PATH=replace_training_process('echo "${@:2}"'),
    )
    assert sorted(log.splitlines()) == [
        f"--arch {arch} --category {category} --seed {seed} --out table/{arch}-{category}-{seed}"
        for arch, category, seed in itertools.product(("mst", "rd"), "ab", "01")
    ]


def test_array_finishes_and_compare_summarizes_it(dataset_directory, capsys):
    run_on_cluster(f"""
        ARCHS=rd CATEGORIES=washer SEEDS="0 1" OUT=table \\
          sbatch --array=0-1 --mem=2G {LAUNCH_DIRECTORY}/array.sbatch {format_flags(dataset_directory)}
        wait_until is_queue_empty
    """)
    assert run_cli("compare", *Path("table").iterdir(), "--format", "csv", "--metric", "aupro") == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    values = [Run(Path(f"table/rd-washer-{seed}")).metrics["test"]["aupro"] for seed in (0, 1)]
    assert (row["category"], row["runs"], float(row["mean"])) == ("washer", "2", pytest.approx(sum(values) / 2))


@pytest.mark.extended
def test_reproduction_runs_as_an_array_beside_the_published_metrics(dataset_directory):
    shutil.copytree(dataset_directory, "my data/MVTec/bottle")
    output, _ = run_on_cluster(f"""
        PYTHONPATH={ROOT} python -m benchmarks.reproduce "my data" --slurm --arch mmr --arch mst \\
          --preset small --steps 2 --batch-size 2 --image-size 64 64
    """)
    metrics = Run(Path("runs/reproduce/mst-bottle-0")).metrics["test"]
    image_auroc, pixel_auroc, aupro = (metrics[name] for name in ("image_auroc", "pixel_auroc", "aupro"))
    row = f"bottle mst 1 of 1 {image_auroc:.3f} 1.000 {pixel_auroc:.3f} 0.981 {aupro:.3f} -"
    assert row in " ".join(output.split()) and "depart from the papers' protocols" in output


@pytest.mark.skipif(
    not (os.environ.get("SCRONTAB") or shutil.which("scrontab") or os.environ.get("CI")), reason="no scrontab"
)
def test_scrontab_entry_trains_and_then_skips_unchanged_data(dataset_directory):
    # A scrontab entry gets no environment, so this one sets the variables that isolate the test.
    names = ("HOME", "PATH", "HF_HOME", "DISTILL_CACHE", "WANDB_MODE")
    settings = shlex.join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    entry = (
        (LAUNCH_DIRECTORY / "retrain.scrontab")
        .read_text()
        .replace("0 2 * * * exec", f"* * * * * exec env {settings} $(cat slurm)")
    )
    entry = entry.replace("/path/to/distill-ad", str(ROOT)).replace("/path/to/photos", str(dataset_directory))
    entry = entry.replace("/path/to/runs", f"runs {format_flags(dataset_directory)}")
    Path("table").write_text(f"#SCRON --chdir={Path.cwd()}\n{entry}")
    _, log = run_on_cluster(f"""
        echo "SLURM_CONF=$SLURM_CONF" >slurm
        {os.environ.get("SCRONTAB", "scrontab")} table
        wait_until "grep -qsE 'unchanged|rror' distill-retrain.log"
    """)
    assert log.count("Training rd") == 1 and "The data is unchanged" in log
    assert Run(Path("runs/latest")).is_finished


def test_sweep_uses_both_nodes_needs_its_token_survives_requeue_and_cleans_up(dataset_directory):
    Path("study.yaml").write_text("space: {optim.lr: [0.001, 0.002, 0.003]}\nfinalists: 0")
    flags = format_flags(dataset_directory, 60)
    client = "import sys, ray; ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(); print('admit' + 'ted')"
    output, log = run_on_cluster(f"""
        job=$(sbatch --parsable --nodes=2 {LAUNCH_DIRECTORY}/sweep.sbatch study.yaml {flags} --out out)
        wait_until "has_logged_steps out/trials/001/run-1 1 && has_logged_steps out/trials/002/run-1 1"
        scancel --signal=TERM $job  # as preemption does: to Ray's processes, but not to the batch script
        wait_until "is_pending $job"
        wait_until "ls .job-*/address >/dev/null 2>&1"
        client() {{ timeout 20 env "$@" python -c "{client}" "$(cat .job-*/address)" >client.txt 2>&1 || true; }}
        client RAY_AUTH_MODE=disabled && cp client.txt no-token.txt
        client RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$(echo .job-*/token)"
        stat -c %a .job-*/token
        wait_until is_queue_empty
        sleep 2
        ps -e -o stat=,comm= | grep -v ^Z
    """)
    assert "admitted" in Path("client.txt").read_text() and output.startswith("600")
    assert "admitted" not in (error := Path("no-token.txt").read_text()) and "uthentication" in error
    rows = read_csv("out/trials.csv")
    assert {row["node"] for row in rows} == {"n1", "n2"} and [row["status"] for row in rows] == ["finished"] * 4
    assert " failed " not in log
    assert "Requeueing" in log and Run(Path("out/winner")).is_finished
    remaining_commands = {line.split()[1] for line in output.splitlines()[1:]}
    assert remaining_commands <= {"with-slurm", "bash", "munged", "slurmctld", "slurmscriptd", "slurmd", "ps", "grep"}
    assert not list(Path().glob(".job-*"))
