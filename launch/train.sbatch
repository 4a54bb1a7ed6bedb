#!/usr/bin/env bash
# sbatch [--nodes N --gpus-per-node G --cpus-per-gpu C --partition P --account A] launch/train.sbatch FLAGS
#SBATCH --job-name=distill-train
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# SLURM runs a copy of this file, so the path of the original comes from scontrol.
launch=$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n "s/^ *Command=\(.*\.sbatch\).*/\1/p" | head -n 1)")
source "$launch/common.sh" || exit 1

train --out "runs/job-$SLURM_JOB_ID" "$@" # a later --out takes precedence
finish $?
