#!/usr/bin/env bash
# Runs a command on every VM of a Cloud TPU.
#
#   launch/tpu.sh [--dry-run] ACTION NAME --zone ZONE [OPTION...] [-- COMMAND...]
#
#   create     makes the TPU, unless it exists; replaces a pre-empted one
#   install    copies this checkout to every worker, and installs it
#   run        starts COMMAND on every worker, unless it is running, and returns
#   logs       follows the job's output until it ends
#   stop       makes the job save and stop; with --force, kills it
#   relaunch   creates, installs and runs, again after each pre-emption, until COMMAND ends
#   delete     deletes the TPU, if it exists
#
#   --project ID           default: gcloud's own
#   --type TYPE            for create and relaunch, such as v5litepod-16
#   --version VERSION      for create and relaunch, such as v2-alpha-tpuv5-lite
#   --spot                 a Spot VM
#   --create-option FLAG   passed to gcloud's create; may be repeated
#   --retries N            how often relaunch restarts a job that dies without a pre-emption (default 3)
#   --poll SECONDS         how often relaunch looks (default 60)
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

action='' name='' zone='' type='' version='' project='' signal=TERM retries=3 poll=60
create_options=(--scopes=https://www.googleapis.com/auth/cloud-platform)
while (($#)); do
  case $1 in
    --zone | --project | --type | --version) need_value "$1" "${2-}"; printf -v "${1#--}" %s "$2"; shift ;;
    --retries | --poll) need_number "$1" "${2-}" 0; printf -v "${1#--}" %s "$2"; shift ;;
    --create-option) need_value "$1" "${2-}"; create_options+=("$2"); shift ;;
    --spot) create_options+=(--spot) ;;
    --force) signal=KILL ;;
    --) shift; break ;;
    -*) common_option "$1" ;;
    *)
      [[ ! $name ]] || die "unexpected $1; a command goes after --"
      if [[ $action ]]; then name=$1; else action=$1; fi
      ;;
  esac
  shift
done
[[ $action =~ ^(create|install|run|logs|stop|relaunch|delete)$ ]] || die "give an action; see --help"
need_name "$name"
need_value --zone "$zone"
case $action in create | relaunch) need_value --type "$type" && need_value --version "$version" ;; esac
case $action in
  run | relaunch) (($#)) || die "give the command after --" ;;
  *) (($# == 0)) || die "$action takes no command" ;;
esac
job=$(fingerprint "$@")
worker=plm/code/launch/tpu-worker.sh

tpu() { act gcloud compute tpus tpu-vm "$@" "--zone=$zone" ${project:+"--project=$project"} --quiet; }

on_workers() { tpu ssh "$name" --worker=all --ssh-flag=-oServerAliveInterval=30 "--command=$1"; }

# ask PRETENCE COMMAND...: sets $answer to the command's output. A dry run prints the command and takes the pretence.
ask() {
  if [[ $dry_run ]]; then answer=$1 && "${@:2}"; else answer=$("${@:2}"); fi
}

# Sets $state, to ABSENT if there is no such TPU. A listing, unlike describe, tells that apart from a failed call.
find_state() {
  ask "$name ${1-ABSENT}" tpu list '--format=value(name.basename(),state)' || return
  state=$(awk -v name="$name" '$1 == name { found = 1; print $2 } END { if (!found) print "ABSENT" }' <<<"$answer")
}

# Sets $running and $statuses from the workers' reports, and $stopped if the stop action has been used.
find_job() {
  ask '' on_workers "if [ -e plm/installed ]; then $worker report; else echo worker ended 137; fi" || return
  running=$(awk '$1 == "worker" && $2 == "running" { print $3; exit }' <<<"$answer")
  statuses=$(awk '$1 == "worker" && $2 == "ended" { print $3 }' <<<"$answer")
  stopped=$(awk '$1 == "worker" && $2 == "stopped"' <<<"$answer")
  [[ $dry_run || $running$statuses ]] || return
  [[ ! $running || $running == "$job" ]] || die "another job is running on $name; stop it first"
}

is_gone() { [[ $state =~ ^(ABSENT|PREEMPTED|TERMINATED)$ ]]; }

create() {
  if [[ $state != ABSENT ]]; then tpu delete "$name" || return; fi
  tpu create "$name" "--accelerator-type=$type" "--version=$version" "${create_options[@]}"
}

# Not under /tmp, which may be swept during a long relaunch.
pack() {
  archive=${XDG_CACHE_HOME:-$HOME/.cache}/plm-launch/$name-$$.tgz
  act mkdir -p "${archive%/*}"
  [[ $dry_run ]] || trap 'rm -f "$archive"' EXIT
  act tar -czf "$archive" -C "$(dirname "$0")/.." --exclude __pycache__ \
    .python-version README.md configs constraints.txt launch plm_jax pyproject.toml
}

# The job runs in plm/code, so what it wrote there stays.
install() {
  tpu scp "$archive" "$name:plm.tgz" --worker=all --scp-flag=-oServerAliveInterval=30 &&
    on_workers "rm -rf plm/installed plm/code/{configs,launch,plm_jax} && mkdir -p plm/code && tar -xzf plm.tgz -C plm/code && $worker install"
}

# Old statuses go first, so that a worker which misses the start cannot report one as this job's.
start() { on_workers "$worker clear" && on_workers "$(quote "$worker" start "$job" "$@")"; }

count_failure() {
  failures=$((failures + 1))
  say "$1 (failure $failures)"
  if ((failures > retries)); then say "giving up; $name still exists" && exit "$2"; fi
}

# One look at a TPU that is ready. $phase is new, installed, started or ending.
tend() {
  local status
  find_job || return 0
  if [[ $phase == new && $running ]]; then phase=started; fi
  if [[ $phase == new ]]; then
    if install; then phase=installed; else count_failure "the installation failed" 1; fi
  fi
  if [[ $phase == installed ]]; then
    if start "$@"; then phase=started since=$SECONDS; else count_failure "the job did not start" 1; fi
  elif [[ $phase != new ]]; then
    # shellcheck disable=SC2086  # a word for each worker
    status=$(most_telling $statuses)
    if [[ $running ]]; then
      if ((status == 0)) || [[ $stopped ]]; then return; fi
      if [[ $phase == started ]]; then phase=ending && return; fi # time for the others to end by themselves
      on_workers "$worker clear" || return 0
    fi
    if is_final "$status" || [[ $stopped ]]; then
      say "the job ended with status $status; $name still exists"
      exit "$status"
    fi
    if ((SECONDS - since > 3600)); then failures=0; fi
    phase=installed
    if ((status != 130)); then count_failure "the job died with status $status" "$status"; fi
  fi
}

relaunch() {
  phase=new failures=0 since=$SECONDS
  find_state # a wrong zone or a missing login ends here; later failures are waited out
  pack
  while :; do
    if is_gone; then
      say "$name is $state; creating it"
      phase=new failures=0
      if create; then tend "$@"; fi
    elif [[ $state == READY ]]; then
      tend "$@"
    else
      say "$name is ${state:-not answering}; waiting"
    fi
    if [[ $dry_run ]]; then return; fi
    sleep "$poll"
    find_state || state=
  done
}

case $action in
  create) find_state; if is_gone; then create; else say "$name exists, and is $state"; fi ;;
  install) find_job; pack; install ;;
  run) find_job; if [[ $running ]]; then say "the job is running already"; else start "$@"; fi ;;
  logs) on_workers "$worker logs" ;;
  stop) on_workers "$worker stop $signal" ;;
  relaunch) relaunch "$@" ;;
  delete) find_state READY; if [[ $state != ABSENT ]]; then tpu delete "$name"; else say "there is no $name in $zone"; fi ;;
esac
