# Sourced by the sbatch scripts, with $launch set to this directory.
set -uo pipefail

[[ -z ${VIRTUAL_ENV:-} && -d $launch/../.venv ]] && PATH=$launch/../.venv/bin:$PATH
export PYTHONUNBUFFERED=1

restart_count=${SLURM_RESTART_COUNT:-0}
max_restarts=${DISTILL_MAX_RESTARTS:-20}
if ((restart_count > max_restarts)); then
  echo "Error: restarted $restart_count times, above DISTILL_MAX_RESTARTS=$max_restarts." >&2
  exit 1
fi

# Shared by the job's nodes, and private to its user.
job_directory=$(mktemp -d "$PWD/.job-XXXXXXXX") || exit 1
trap 'rm -rf "$job_directory"' EXIT
export DISTILL_STOP_FILE=$job_directory/stop
trap 'touch "$DISTILL_STOP_FILE"' USR1 TERM

# The last task of an array has the array's own job id, which alone would address every task.
job_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol --oneliner show node "$first_node" | grep -oP 'NodeAddr=\K\S+')
export MASTER_ADDR

# Prints the number of GPUs on all nodes of the job, from a line such as JOB_GRES=gpu:a100:2,gpu:v100:1.
count_job_gpus() {
  scontrol --details show job "$job_id" | grep -oP '^\s*JOB_GRES=\K.*' | tr , '\n' |
    awk -F: '$1 == "gpu" { count += $NF } END { print count + 0 }'
}

# Runs one task on each node, which sees all CPUs and GPUs that the job has there, however they were requested.
# srun would otherwise apply the job's per-task options again.
unset "${!SLURM_NTASKS@}" "${!SLURM_CPUS_PER_@}" "${!SLURM_GPUS_PER_@}" "${!SLURM_TRES_@}" SLURM_GPUS SLURM_GPU_BIND
srun_on_nodes=(srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)
srun_on_nodes+=(--whole --kill-on-bad-exit)
# A site's default binding could confine the task to one core. Without these plugins, srun warns of the option.
grep -qE '^TaskPlugin .*(affinity|cgroup)' <<<"$(scontrol show config)" && srun_on_nodes+=(--cpu-bind=none)
gpu_count=$(count_job_gpus)
((gpu_count)) && srun_on_nodes+=(--gpus="$gpu_count" --gpu-bind=none)

# Returns the exit status of a background process. A trapped signal interrupts `wait`, but not the process.
wait_for_process() {
  while kill -0 "$1" 2>/dev/null; do
    wait "$1"
  done
  wait "$1"
}

# Exits with the given status, and first requeues the job if that status means that it was stopped.
finish() {
  local status=$1
  # 75: saved and stopped. 138 and 143: killed by SIGUSR1 or SIGTERM before there was anything to save.
  [[ $status =~ ^(138|143)$ && -f $DISTILL_STOP_FILE ]] && status=75
  # After scancel, and when SLURM itself requeues, the job is no longer RUNNING.
  if [[ $status == 75 && $(squeue --noheader --jobs "$job_id" --format %T) == RUNNING ]]; then
    if ((restart_count < max_restarts)); then
      echo "Requeueing (restart $((restart_count + 1)) of at most $max_restarts)."
      rm -rf "$job_directory" # SLURM may kill this shell before its exit trap
      scontrol requeue "$job_id"
    else
      echo "Error: not requeued, because DISTILL_MAX_RESTARTS=$max_restarts is reached. Submit again with the same --out." >&2
    fi
  fi
  exit "$status"
}

# Prints the number of ranks of each node, in node order: one for each GPU, or one without GPUs.
list_rank_counts() {
  "${srun_on_nodes[@]}" bash -c 'echo "ranks $SLURM_NODEID ${DISTILL_RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}"' |
    grep '^ranks ' | sort -n -k 2 | cut -d ' ' -f 3 | xargs
}

# Runs launch/train.py with the given flags on every rank, and returns its exit status.
train() {
  local rank_counts port status_directory
  rank_counts=$(list_rank_counts) || return
  port=$(python -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')
  status_directory=$(mktemp -d "$job_directory/status-XXXXXXXX")
  "${srun_on_nodes[@]}" bash "$launch/rank.sh" "$rank_counts" "$port" "$status_directory" "$launch/train.py" "$@" &
  wait_for_process $!
  local step_status=$? rank_statuses failure
  rank_statuses=$(cat "$status_directory"/* 2>/dev/null | sort -n)
  grep -qx 75 <<<"$rank_statuses" && return 75 # a rank exits with 75 only after the checkpoint is written
  failure=$(grep -vx 0 <<<"$rank_statuses" | head -n 1) # the lowest status: an error, not the signal that followed it
  return "${failure:-$step_status}"
}
