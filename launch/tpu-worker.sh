#!/usr/bin/env bash
# The part of tpu.sh that runs on each TPU VM, from ~/plm/code.
#
#   tpu-worker.sh install | start ID COMMAND... | report | logs | stop TERM|KILL | clear
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

script=$(realpath "$0")
code=${script%/launch/*}
cd "$code/.."

# The job holds this lock for as long as it lives, so neither a reboot nor a reused process id can mislead.
is_running() { ! flock --shared --nonblock job.lock true; }

case ${1-} in
  install)
    "$code/launch/install.sh" venv tpu
    touch installed
    ;;
  start)
    [[ -e installed ]] || die "nothing is installed here; run tpu.sh install"
    exec 9>job.lock
    flock --timeout 2 9 || exit 0 # gcloud repeats a command whose connection dropped
    rm -f job.status job.pid job.stopped
    echo "$2" >job.id
    setsid --fork "$script" job "${@:3}" </dev/null >>job.log 2>&1
    until [[ -s job.pid ]]; do sleep 0.05; done
    ;;
  job)
    trap : TERM # outlive the command, to record its status
    echo $$ >job.group
    (
      echo $BASHPID >job.pid
      export PATH=$PWD/venv/bin:$PATH PYTHONUNBUFFERED=1
      cd "$code"
      exec "${@:2}"
    ) && status=0 || status=$?
    echo "The job ended with status $status."
    echo "$status" >job.status
    kill -KILL 0 # any workers that it left behind
    ;;
  report)
    if is_running; then
      echo "worker running $(<job.id)"
    else
      echo "worker ended $(cat job.status 2>/dev/null || echo 137)"
    fi
    if [[ -e job.stopped ]]; then echo "worker stopped"; fi
    ;;
  logs)
    [[ -e job.log ]] || die "no job has run here"
    flock --shared job.lock true &
    tail --lines 100 --follow --sleep-interval 0.2 --pid $! job.log
    ;;
  stop)
    touch job.stopped
    if is_running; then kill "-$2" "$(<job.pid)" || true; fi
    flock --shared --timeout 600 job.lock true || die "the job is still running; stop --force kills it"
    ;;
  clear)
    if is_running; then kill -KILL -- "-$(<job.group)" || true; fi
    flock --shared --timeout 60 job.lock rm -f job.status
    ;;
  *) usage && exit 2 ;;
esac
