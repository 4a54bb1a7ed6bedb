#!/usr/bin/env bash
# retrain.sh DATA RUNS [FLAGS]: trains if the data has changed, and moves RUNS/latest if the new model is no worse.
# A run is named after its data's hash, so a finished run is not repeated, and an interrupted run resumes.
launch=$(dirname "$(realpath "$0")")
data=${1:?DATA is required} runs_directory=${2:?RUNS, the directory for the runs, is required}
shift 2
unset SLURM_RESTART_COUNT # scrontab counts each scheduled start as a restart
source "$launch/common.sh" || exit 1

data_hash=$(python -m distill.cli inspect "$data" --skip-bad --hash) || exit 1
run_directory=$runs_directory/$data_hash
if [[ -f $run_directory/metrics.json ]]; then
  echo "The data is unchanged ($data_hash), so no model is trained."
else
  rate_flag=$(python -m distill.cli.retrain rate "$run_directory" "$@") || exit 1
  train --data "$data" --out "$run_directory" ${rate_flag:+"$rate_flag"} "$@" || exit
fi
python -m distill.cli.retrain promote "$run_directory" "$@"
