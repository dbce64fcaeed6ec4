#!/usr/bin/env bash
# Runs a sweep as several processes on this machine, over loopback. With GPUs, each gets one.
#
#   launch/local.sh [--dry-run] PROCESSES --config=NAME [other arguments of jfsl.main]
set -euo pipefail

dry_run=false
if [[ ${1-} == --dry[-_]run ]]; then dry_run=true && shift; fi
if [[ ! ${1-} =~ ^[1-9][0-9]*$ || $# -lt 2 ]]; then
  echo "Usage: $0 [--dry-run] PROCESSES --config=NAME [...]" >&2
  exit 2
fi
processes=$1
shift
python=${PYTHON:-python3}
port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

pids=()
trap 'kill ${pids[@]+"${pids[@]}"} 2>/dev/null || true' EXIT
for ((id = 0; id < processes; id++)); do
  command=(env "JAX_LOCAL_DEVICE_IDS=$id" "$python" -m jfsl.main "$@"
    "--coordinator=127.0.0.1:$port" "--num_processes=$processes" "--process_id=$id")
  if $dry_run; then
    printf '%q ' "${command[@]}" && echo
  else
    "${command[@]}" &
    pids+=($!)
  fi
done

# If one process fails, the others stop by themselves.
status=0
for pid in ${pids[@]+"${pids[@]}"}; do wait "$pid" || status=$?; done
pids=()
exit "$status"
