#!/usr/bin/env bash
# Array task N trains with the flags on line N of a file. `make reproduce FLAGS=--slurm` submits it.
#SBATCH --job-name=distill-reproduce
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# SLURM runs a copy of this file, so get the path of the original from scontrol.
launch=$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n "s/^ *Command=\(.*\.sbatch\).*/\1/p" | head -n 1)")/../launch
source "$launch/common.sh" || exit 1

mapfile -t flags < <(sed -n "${SLURM_ARRAY_TASK_ID:?submit with --array}p" "$1" | xargs printf '%s\n')
train "${flags[@]}"
finish $?
