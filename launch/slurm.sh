#!/usr/bin/env bash
# Submits a command to Slurm, as a job that saves before its time limit and requeues itself. Prints the job's id.
#
#   launch/slurm.sh [--dry-run] [OPTION...] [--] COMMAND...
#
#   --nodes N         default 1
#   --gpus N          GPUs on each node, with a task for each
#   --tasks N         tasks on each node, where there are no GPUs (default 1)
#   --array N         a job array in place of those: task I runs COMMAND --part I/N
#   --grace SECONDS   how long before the time limit to save (default 300)
#   --retries N       how often in a row a job that dies is requeued (default 3)
#   --sbatch OPTION   passed to sbatch, such as --sbatch --time=4:00:00; may be repeated
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes='' gpus='' tasks='' array='' grace=300 retries=3 extra=()
while [[ ${1-} == -* ]]; do
  case $1 in
    --nodes | --gpus | --tasks | --array | --grace) need_number "$1" "${2-}"; printf -v "${1#--}" %s "$2"; shift ;;
    --retries) need_number "$1" "${2-}" 0; retries=$2; shift ;;
    --sbatch) need_value "$1" "${2-}"; extra+=("$2"); shift ;;
    --) shift; break ;;
    *) common_option "$1" ;;
  esac
  shift
done
(($#)) || die "no command given; see --help"
[[ ! $gpus || ! $tasks ]] || die "--gpus sets the number of tasks, so leave out --tasks"
[[ ! $array || ! $nodes$gpus$tasks ]] || die "each task of an array is one process; leave out --nodes, --gpus and --tasks"

if [[ $array ]]; then
  shape=("--array=0-$((array - 1))" --ntasks=1 --output=plm-%A_%a.log)
else
  # The name follows from the command, so a second submission waits for the first.
  shape=("--nodes=${nodes:-1}" "--ntasks-per-node=${gpus:-${tasks:-1}}" ${gpus:+"--gres=gpu:$gpus"})
  shape+=(--dependency=singleton --output=plm-%j.log)
fi
launch=$(cd "$(dirname "$0")" && pwd)
# The command travels as one word, since sbatch and srun take a lone colon for their own.
act sbatch --parsable "--job-name=plm-$(fingerprint "$PWD" "$@")" "${shape[@]}" "--signal=TERM@$grace" --requeue \
  --open-mode=append ${extra[@]+"${extra[@]}"} "$launch/slurm-job.sh" "$launch" "$retries" "$array" "$(quote "$@")"
