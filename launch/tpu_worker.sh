#!/usr/bin/env bash
# What tpu.sh runs on each host. gcloud repeats its command after a dropped connection, so the sweep
# starts only once and outlives the connection, and each call follows its log to the end.
set -uo pipefail

sweep() {
  # The images' own Python may be too old.
  pip install --quiet --user uv &&
    python3 -m uv run --no-project --python 3.14 --with "$(ls jfsl-*.whl)[tpu,gcs]" \
      python -m jfsl.main "$@" --distributed
  echo $? >sweep/status
}

if mkdir sweep 2>/dev/null; then
  trap '' HUP
  : >sweep/log
  sweep "$@" </dev/null &>sweep/log &
  echo $! >sweep/pid
fi
tail -n +1 --follow "--pid=$(<sweep/pid)" sweep/log
exit "$(cat sweep/status || echo 1)"
