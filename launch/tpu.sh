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
own_agent=false

run() {
  if $dry_run; then printf '%q ' "$@" && echo; else "$@"; fi
}

read_state() {
  local try
  if $dry_run; then state=ACTIVE && return; fi
  for try in {1..10}; do
    state=$(gcloud compute tpus queued-resources describe "$name" "$zone" \
      --format='value(state.state)') && return
    sleep "${POLL_SECONDS:-30}"
  done
  echo "The TPUs' state could not be read in $try tries." >&2
  exit 1 # They are billed meanwhile, so they must be released.
}

# gcloud reaches several workers at once only with its key in an agent.
load_key() {
  local key=$HOME/.ssh/google_compute_engine
  if $dry_run || ssh-add -T "$key.pub" 2>/dev/null; then return; fi
  [[ -f $key ]] || { mkdir -p "$HOME/.ssh" && ssh-keygen -q -t rsa -f "$key"; }
  eval "$(ssh-agent -s)" >/dev/null
  own_agent=true
  ssh-add -q "$key"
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
    read_state
    case $state in
      ACTIVE) return ;;
      SUSPENDING | SUSPENDED | FAILED) return 1 ;;
    esac
    sleep "${POLL_SECONDS:-30}"
  done
}

sweep() {
  # %q keeps the arguments as they are in the remote shell.
  run gcloud compute tpus tpu-vm scp "$wheels"/jfsl-*.whl "$(dirname "$0")/tpu_worker.sh" \
    "$name:" "$zone" --worker=all &&
    run gcloud compute tpus tpu-vm ssh "$name" "$zone" --worker=all \
      "--command=bash tpu_worker.sh$(printf ' %q' "$@")"
}

trap 'release; rm -r "$wheels"; if $own_agent; then ssh-agent -k >/dev/null; fi' EXIT
load_key
run "${PYTHON:-python3}" -m pip wheel --quiet --no-deps "--wheel-dir=$wheels" "$(dirname "$0")/.."
for ((attempt = 1; attempt <= ${ATTEMPTS:-20}; attempt++)); do
  if acquire; then
    if sweep "$@"; then exit; fi
    sleep "${POLL_SECONDS:-30}" # The request's state lags behind a preemption.
    read_state
    if [[ $state == ACTIVE ]]; then
      echo "The sweep failed, and its TPUs were not preempted." >&2
      exit 1
    fi
  fi
  echo "Attempt $attempt lost its TPUs." >&2
  release
done
exit 1
