#!/usr/bin/env bash
# One run for each model, category and seed. The array needs as many tasks as there are runs:
# ARCHS="mst rd" CATEGORIES="bottle cable" SEEDS="0 1 2" OUT=runs/table sbatch --array=0-11 launch/array.sbatch FLAGS
#SBATCH --job-name=distill-array
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# SLURM runs a copy of this file, so the path of the original comes from scontrol.
launch=$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n "s/^ *Command=\(.*\.sbatch\).*/\1/p" | head -n 1)")
source "$launch/common.sh" || exit 1

read -ra archs <<<"${ARCHS:?set it to the model names}"
read -ra categories <<<"${CATEGORIES:?set it to the category names}"
read -ra seeds <<<"${SEEDS:-0}"
task=${SLURM_ARRAY_TASK_ID:?submit with --array}
run_count=$((${#archs[@]} * ${#categories[@]} * ${#seeds[@]}))
if ((task >= run_count)); then
  echo "Error: there are $run_count runs, so use --array=0-$((run_count - 1))." >&2
  exit 1
fi
seed=${seeds[task % ${#seeds[@]}]}
category=${categories[task / ${#seeds[@]} % ${#categories[@]}]}
arch=${archs[task / ${#seeds[@]} / ${#categories[@]}]}

output_directory=${OUT:-runs/array-$SLURM_ARRAY_JOB_ID}/$arch-$category-$seed
mkdir -p "$output_directory" # so that `distill compare` sees a task that fails before it trains
train "$@" --arch "$arch" --category "$category" --seed "$seed" --out "$output_directory"
finish $?
