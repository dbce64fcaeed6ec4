#!/usr/bin/env bash
# Runs a sweep as a Slurm job, with one task per node that uses all of the node's GPUs. The job is
# requeued after preemption or a node's failure, and when its time runs out, and then resumes.
#
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh --config=NAME --workdir=SHARED_FOLDER [...]
#   launch/slurm.sh --dry-run --config=NAME [...]
#
#SBATCH --job-name=jfsl
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

dry_run=false
if [[ ${1-} == --dry[-_]run ]]; then dry_run=true && shift; fi
# Since Slurm 22.05, srun may not inherit the job's number of cores.
command=(srun --kill-on-bad-exit=1 "--cpus-per-task=${SLURM_CPUS_PER_TASK:-16}"
  "${PYTHON:-python3}" -m jfsl.main "$@" --distributed)
if $dry_run; then
  printf '%q ' "${command[@]}" && echo
  exit
fi

: "${SLURM_JOB_ID:?Submit this script with sbatch}"
trap 'echo "Out of time, so requeuing."; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
# Bash runs a trap during `wait`, but not during a command in the foreground.
"${command[@]}" &
wait $!
