"""Jobs on a SLURM cluster with dummy GPUs: three on node n1, and one on n2."""

from pathlib import Path

import pytest
import torch

from tests.launch.support import LAUNCH_DIRECTORY, format_flags, needs_slurm, replace_training_process, run_on_cluster
from tests.support import count_logged_steps
from tests.sweeps.support import read_trials, write_study

pytestmark = [pytest.mark.slow, needs_slurm]

CLUSTER = {"NODE_GPUS": "3 1", "NODE_CPUS": "6"}
TRAIN_SCRIPT = LAUNCH_DIRECTORY / "train.sbatch"
SWEEP_SCRIPT = LAUNCH_DIRECTORY / "sweep.sbatch"


def read_job_log(job_id):
    return Path(f"slurm-{job_id}.out").read_text()


def test_every_gpu_gets_one_rank_however_it_was_requested():
    path = replace_training_process("""
        IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
        echo "${RANK:-0}/${WORLD_SIZE:-1} $SLURMD_NODENAME gpu${gpus[LOCAL_RANK % ${#gpus[@]}]} $OMP_NUM_THREADS"
    """)
    all_gpus = ["0/4 n1 gpu0", "1/4 n1 gpu1", "2/4 n1 gpu2", "3/4 n2 gpu0"]
    cases = {  # sbatch's options: each rank's GPU, and its thread count
        "--gpus=4": (all_gpus, [1, 1, 1, 1]),
        "--ntasks=4 --gpus-per-task=1 --cpus-per-task=2": (all_gpus, [2, 2, 2, 2]),
        "--nodes=2 --exclusive": (all_gpus, [2, 2, 2, 6]),
        "--nodes=2 --gpus-per-node=1 --cpus-per-gpu=3": (["0/2 n1 gpu0", "1/2 n2 gpu0"], [3, 3]),
        "--ntasks=1 --gpus-per-task=2 --cpus-per-task=4": (["0/2 n1 gpu0", "1/2 n1 gpu1"], [2, 2]),
        "--ntasks=2 --gres=gpu:2 --gpu-bind=single:1": (["0/2 n1 gpu0", "1/2 n1 gpu1"], [1, 1]),
        "--nodelist=n2 --gres=gpu:1": (["0/1 n2 gpu0"], [1]),
    }
    script = "".join(f"sbatch {options} {TRAIN_SCRIPT}; wait_until is_queue_empty\n" for options in cases)
    run_on_cluster(script, PATH=path, **CLUSTER)
    for job_id, (options, (ranks, thread_counts)) in enumerate(cases.items(), 1):
        expected = [f"{rank} {thread_count}" for rank, thread_count in zip(ranks, thread_counts)]
        assert sorted(read_job_log(job_id).splitlines()) == expected, options


def test_status_75_waits_for_rank_0_and_requeues_but_a_failure_ends_the_job():
    path = replace_training_process("""
        [[ $RANK == "$EXITING_RANK" ]] && touch "$DISTILL_STOP_FILE" && exit "$STATUS"
        sleep "$DELAY"
        echo "rank $RANK closed the run"
        exit 75
    """)
    output, _ = run_on_cluster(
        f"""
        EXITING_RANK=1 STATUS=3 DELAY=600 sbatch --gpus=4 {TRAIN_SCRIPT}
        wait_until is_queue_empty
        scontrol show job 1
        pgrep --full "^sleep 600" && exit 1
        EXITING_RANK=3 STATUS=75 DELAY=2 sbatch --gpus=4 {TRAIN_SCRIPT}
        wait_until "grep -qs Requeueing slurm-2.out && is_pending 2"
        """,
        PATH=path,
        **CLUSTER,
    )
    assert "JobState=FAILED" in output and "ExitCode=3:0" in output and "Requeueing" not in read_job_log(1)
    assert all(f"rank {rank} closed the run" in read_job_log(2) for rank in range(3))


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch would use the real GPU")
def test_job_that_cannot_use_its_gpus_fails_and_is_not_requeued(dataset_directory):
    flags, study = format_flags(dataset_directory), write_study("space: {optim.lr: [0.001]}")
    output, log = run_on_cluster(
        f"""
        sbatch --gpus=1 {TRAIN_SCRIPT} {flags}
        sbatch --gpus=1 {SWEEP_SCRIPT} {study} {flags}
        ARCHS=rd CATEGORIES=washer sbatch --gpus=1 --array=0 {LAUNCH_DIRECTORY}/array.sbatch {flags}
        wait_until is_queue_empty
        scontrol show job
        """,
        **CLUSTER,
    )
    assert log.count("Error: SLURM allocated 1 GPUs on this node, but PyTorch") == 3 and "Traceback" not in log
    assert output.count("JobState=FAILED") == output.count("Restarts=0") == 3


def test_uneven_ranks_join_one_group_and_report_an_indivisible_batch(dataset_directory):
    script = f"sbatch --nodes=2 --gpus=3 {TRAIN_SCRIPT} {format_flags(dataset_directory)}; wait_until is_queue_empty"
    _, log = run_on_cluster(script, ACCELERATE_USE_CPU="true", **CLUSTER)
    assert "train.batch_size 4 is not divisible by 3 processes" in log


def test_sweep_with_one_cpu_per_node_uses_every_gpu_and_saves_on_scancel(dataset_directory):
    flags, study = format_flags(dataset_directory, 9000), write_study("space: {optim.lr: [0.001, 0.002]}")
    _, log = run_on_cluster(
        f"""
        sbatch --nodes=2 --gpus=3 {SWEEP_SCRIPT} {study} {flags} --out out
        for trial in 001 002 003; do wait_until "has_logged_steps out/trials/$trial/run-1 1 || is_queue_empty"; done
        scancel 1
        wait_until is_queue_empty
        """,
        ACCELERATE_USE_CPU="true",
        **CLUSTER,
    )
    trials = read_trials("out")
    assert sorted(trial["node"] for trial in trials.values()) == ["n1", "n1", "n2"], log
    assert "stopped and saved" in log and "Requeueing" not in log
    for name, trial in trials.items():
        directory = Path("out/trials", name, "run-1")
        assert trial["status"] == "waiting"
        assert (directory / f"checkpoints/step-{count_logged_steps(directory):09d}.safetensors").is_file()
