#!/usr/bin/env bash
# Trains a bank's networks side by side on this machine, as independent jobs with one GPU each.
#
#   launch/bank.sh JOBS --config=NAME --workdir=BANK [other arguments of jfsl.main]
set -euo pipefail

if [[ ! ${1-} =~ ^[1-9][0-9]*$ || $# -lt 2 ]]; then
  echo "Usage: $0 JOBS --config=NAME --workdir=BANK [...]" >&2
  exit 2
fi
jobs=$1
shift
IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((jobs - 1)))}"
if ((${#gpus[@]} < jobs)); then
  echo "$jobs jobs need as many GPUs, but CUDA_VISIBLE_DEVICES names ${#gpus[@]}." >&2
  exit 2
fi

pids=()
trap 'kill ${pids[@]+"${pids[@]}"} 2>/dev/null || true' EXIT
for ((job = 0; job < jobs; job++)); do
  CUDA_VISIBLE_DEVICES=${gpus[job]} "${PYTHON:-python3}" -m jfsl.main "$@" \
    "--config.bank.jobs=$jobs" "--config.bank.job=$job" &
  pids+=($!)
done

status=0
for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
pids=()
exit "$status"
