#!/usr/bin/env bash
# Runs a command as several hosts on this machine, over loopback.
#
#   launch/local.sh [--dry-run] [--processes N] [--devices D] [--] COMMAND...
#
#   --processes N   how many hosts (default 2)
#   --devices D     devices for each (default: an equal share of the GPUs, or one CPU device)
#
# SIGTERM or Ctrl-C saves and stops; a second Ctrl-C kills. JAX_PLATFORMS=cpu leaves GPUs alone.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

processes=2 devices=
while [[ ${1-} == -* ]]; do
  case $1 in
    --processes) need_number "$1" "${2-}"; processes=$2; shift ;;
    --devices) need_number "$1" "${2-}"; devices=$2; shift ;;
    --) shift; break ;;
    *) common_option "$1" ;;
  esac
  shift
done
(($#)) || die "no command given; see --help"

count_gpus() {
  if [[ ${JAX_PLATFORMS-} == cpu ]]; then
    echo 0
  elif [[ ${CUDA_VISIBLE_DEVICES+set} ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true
  fi
}

gpus=$(count_gpus)
devices=${devices:-$((gpus > processes ? gpus / processes : 1))}
((gpus == 0 || processes * devices <= gpus)) || die "$((processes * devices)) GPUs are needed, and there are $gpus"
port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')

pids=() signal='' forwarded='' deadline='' status=0
trap 'signal=${signal:-TERM}' TERM HUP
trap 'if [[ $signal ]]; then deadline=0 status=$(most_telling "$status" 137); fi; signal=INT' INT

set -m # a process group for each host, so that the terminal's Ctrl-C reaches only this script
for ((host = 0; host < processes; host++)); do
  share=JAX_NUM_CPU_DEVICES=$devices
  if ((gpus)); then share=JAX_LOCAL_DEVICE_IDS=$(seq -s , $((host * devices)) $(((host + 1) * devices - 1))); fi
  line=(env "PLM_COORDINATOR=127.0.0.1:$port" "PLM_HOSTS=$processes" "PLM_HOST=$host" "$share" "$@")
  if [[ $dry_run ]]; then
    echo "$(quote "${line[@]}") &"
  else
    "${line[@]}" </dev/null &
    pids+=($!)
  fi
done
if [[ $dry_run ]]; then echo wait && exit; fi

# Should this script be killed outright, the hosts follow it: the pipe closes when it dies.
exec 9> >(
  set -m
  { read -r _ || kill -KILL -- "${pids[@]/#/-}"; } <&0 >/dev/null 2>&1 &
)
set +m

while ((${#pids[@]})); do
  if [[ $signal && ! $forwarded ]]; then
    kill -TERM "${pids[@]}" 2>/dev/null || true
    forwarded=1
  fi
  if [[ $deadline ]] && ((SECONDS >= deadline)); then
    kill -KILL -- "${pids[@]/#/-}" || true
    wait "${pids[@]}" || true
    break
  fi 2>/dev/null
  for host in "${!pids[@]}"; do
    if kill -0 "${pids[host]}" 2>/dev/null; then continue; fi
    wait "${pids[host]}" && ended=0 || ended=$?
    status=$(most_telling "$status" "$ended")
    case $ended in
      0) patience= ;;
      130) patience=60 ;;
      1 | 2 | 75) patience=5 ;; # time for the others to say why
      *) patience=0 ;;
    esac
    if [[ $patience ]] && [[ ! $deadline || $((SECONDS + patience)) -lt $deadline ]]; then
      deadline=$((SECONDS + patience))
    fi
    kill -KILL -- "-${pids[host]}" 2>/dev/null || true # any workers that it left behind
    unset 'pids[host]'
  done
  sleep 0.1 || true
done
echo >&9
exit "$status"
