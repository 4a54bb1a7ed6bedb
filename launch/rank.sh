# The srun task of one node, which starts its ranks: rank.sh RANK_COUNTS MASTER_PORT STATUS_DIRECTORY SCRIPT [FLAGS]
# RANK_COUNTS lists the number of ranks of each node. Each rank writes its exit status to STATUS_DIRECTORY.
read -ra rank_counts <<<"$1"
master_port=$2 status_directory=$3
shift 3

world_size=0
for node in "${!rank_counts[@]}"; do
  ((node == SLURM_NODEID)) && first_rank=$world_size
  ((world_size += rank_counts[node]))
done
local_world_size=${rank_counts[SLURM_NODEID]}
export OMP_NUM_THREADS=$((SLURM_CPUS_ON_NODE > local_world_size ? SLURM_CPUS_ON_NODE / local_world_size : 1))

run_rank() {
  local local_rank=$1 rank=$((first_rank + $1))
  shift
  trap : USR1 TERM
  if ((world_size > 1)); then
    export RANK=$rank LOCAL_RANK=$local_rank WORLD_SIZE=$world_size LOCAL_WORLD_SIZE=$local_world_size
    export MASTER_PORT=$master_port
  fi
  python "$@"
  local status=$?
  echo "$status" >"$status_directory/$rank"
  # Status 75 is no failure: --kill-on-bad-exit would kill the ranks that are still closing the run.
  ((status == 0 || status == 75)) || kill -USR2 0
}

trap : USR1 TERM   # SLURM signals every process, and the ranks handle it themselves
trap 'exit 1' USR2 # a failed rank kills this task's process group, and srun then kills the other nodes' tasks
for ((local_rank = 0; local_rank < local_world_size; local_rank++)); do
  run_rank "$local_rank" "$@" &
done
until wait; do :; done
