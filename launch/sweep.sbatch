#!/usr/bin/env bash
# sbatch [--nodes N --gpus-per-node G --cpus-per-gpu C --partition P] launch/sweep.sbatch STUDY.yaml FLAGS
#SBATCH --job-name=distill-sweep
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# SLURM runs a copy of this file, so the path of the original comes from scontrol.
launch=$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n "s/^ *Command=\(.*\.sbatch\).*/\1/p" | head -n 1)")
source "$launch/common.sh" || exit 1

# Without a token, any user of these nodes could run code through Ray's ports.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$job_directory/token DISTILL_RAY_NODES=$SLURM_JOB_NUM_NODES
unset RAY_AUTH_TOKEN
(umask 077 && python -c 'import secrets; print(secrets.token_hex(32), end="")' >"$RAY_AUTH_TOKEN_PATH")

is_ray_ready() {
  local checked_files=("$job_directory"/checked-*)
  [[ -f $job_directory/address && ${#checked_files[@]} == "$SLURM_JOB_NUM_NODES" ]]
}

touch "$job_directory/running"
"${srun_on_nodes[@]}" python -m sweeps.node "$job_directory" &
ray_pid=$!
until is_ray_ready; do
  if ! kill -0 "$ray_pid" 2>/dev/null; then
    echo "Error: Ray did not start." >&2
    wait_for_process "$ray_pid"
    finish $?
  fi
  sleep 1
done

python -m sweeps.run --out "runs/job-$SLURM_JOB_ID" "$@" --address "$(<"$job_directory/address")" &
wait_for_process $!
status=$?
rm "$job_directory/running"
# When a node fails, SLURM sends SIGTERM to the others, which stops the sweep. That is no reason to requeue it.
wait_for_process "$ray_pid" || ((status != 75)) || status=1
finish $status
