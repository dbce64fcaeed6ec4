#!/usr/bin/env bash
# Runs a sweep on Cloud TPU Spot VMs. After each preemption it requests new ones, and the sweep
# resumes from its bucket. The TPUs are deleted when this script ends. Run it in a checkout.
#
#   ZONE=us-west4-a launch/tpu.sh [--dry-run] --config=NAME --workdir=gs://BUCKET/RUN \
#     --config.data_dir=gs://BUCKET/DATA [...]
#
# Optional variables: NAME, ACCELERATOR, RUNTIME, ATTEMPTS and POLL_SECONDS.
set -euo pipefail

dry_run=false
if [[ ${1-} == --dry[-_]run ]]; then dry_run=true && shift; fi
if [[ " $* " != *" --workdir"[=\ ]*://* ]]; then
  echo "Give a --workdir in a bucket: preempted TPUs lose their disks." >&2
  exit 2
fi
zone=--zone=${ZONE:?Set ZONE to a zone with TPUs}
name=${NAME:-jfsl-$$}
wheels=$(mktemp -d)
requested=false

run() {
  if $dry_run; then printf '%q ' "$@" && echo; else "$@"; fi
}

state() {
  if $dry_run; then echo ACTIVE && return; fi
  gcloud compute tpus queued-resources describe "$name" "$zone" --format='value(state.state)'
}

release() {
  if $requested; then
    run gcloud compute tpus queued-resources delete "$name" "$zone" --force --quiet
    requested=false
  fi
}

# Fails if the TPUs are preempted before they are ready.
acquire() {
  run gcloud compute tpus queued-resources create "$name" "$zone" "--node-id=$name" --spot \
    "--accelerator-type=${ACCELERATOR:-v5litepod-16}" \
    "--runtime-version=${RUNTIME:-v2-alpha-tpuv5-lite}" || exit
  requested=true
  while true; do
    case $(state) in
      ACTIVE) return ;;
      SUSPENDING | SUSPENDED | FAILED) return 1 ;;
    esac
    sleep "${POLL_SECONDS:-30}"
  done
}

sweep() {
  # The images' own Python may be too old. %q keeps the arguments as they are in the remote shell.
  local remote
  remote="pip install --quiet --user uv && python3 -m uv run --no-project --python 3.12"
  remote+=" --with \"\$(ls jfsl-*.whl)[tpu,gcs]\" python -m jfsl.main $(printf '%q ' "$@")--distributed"
  run gcloud compute tpus tpu-vm scp "$wheels"/jfsl-*.whl "$name:" "$zone" --worker=all &&
    run gcloud compute tpus tpu-vm ssh "$name" "$zone" --worker=all "--command=$remote"
}

trap 'release; rm -r "$wheels"' EXIT
run "${PYTHON:-python3}" -m pip wheel --quiet --no-deps "--wheel-dir=$wheels" "$(dirname "$0")/.."
for ((attempt = 1; attempt <= ${ATTEMPTS:-20}; attempt++)); do
  if acquire; then
    if sweep "$@"; then exit; fi
    sleep "${POLL_SECONDS:-30}" # The request's state lags behind a preemption.
    if [[ $(state) == ACTIVE ]]; then
      echo "The sweep failed, and its TPUs were not preempted." >&2
      exit 1
    fi
  fi
  echo "Attempt $attempt lost its TPUs." >&2
  release
done
exit 1
