#!/usr/bin/env bash
# The batch script that slurm.sh submits. Slurm runs a copy of it, so it is told where launch/ is.
#
#   slurm-job.sh LAUNCH RETRIES PARTS COMMAND_LINE
set -euo pipefail
# shellcheck source=launch/common.sh
source "$1/common.sh"
retries=$2 parts=$3 line=$4

job=$SLURM_JOB_ID
if [[ $parts ]]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's plain id would requeue the whole array
  line+=" --part $SLURM_ARRAY_TASK_ID/$parts"
fi

# srun would report only the highest status, so each task prints its own. A task that was killed takes the others
# with it at once; after an orderly end they get time to finish.
# shellcheck disable=SC2016
task='trap : TERM; (eval "exec $1"); status=$?
echo "Task $SLURM_PROCID ended with status $status"
case $status in 0 | 1 | 2 | 75 | 130) ;; *) exit $status ;; esac'
output=$(mktemp)
trap 'rm -f "$output"' EXIT
srun --kill-on-bad-exit=1 --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$task" task "$line" | tee "$output" || true
mapfile -t statuses < <(sed -n 's/^.*Task [0-9]* ended with status \([0-9]*\)$/\1/p' "$output")
((${#statuses[@]} >= SLURM_NTASKS)) || statuses+=(137)
status=$(most_telling "${statuses[@]}")

tally=plm-$job.failures failures=0
if ! is_final "$status" && ((status != 130)); then failures=$(($(cat "$tally" 2>/dev/null || echo 0) + 1)); fi
rm -f "$tally"
if ! is_final "$status" && ((failures <= retries)); then
  if ((failures)); then echo "$failures" >"$tally"; fi
  echo "Requeueing job $job after status $status"
  scontrol requeue "$job" || true
fi
exit "$status"
