#!/usr/bin/env bash
# Installs this checkout into a virtual environment, with JAX's build for an accelerator.
#
#   launch/install.sh [--dry-run] FOLDER tpu|cuda13|cuda12|cpu
#
# Any python3 with pip will do: uv supplies the project's Python. The command is then FOLDER/bin/plm.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

while [[ ${1-} == -* ]]; do common_option "$1" && shift; done
[[ $# == 2 && $2 =~ ^(tpu|cuda13|cuda12|cpu)$ ]] || die "give a folder and one of tpu, cuda13, cuda12 and cpu"
venv=$1
[[ $venv == /* ]] || venv=$PWD/$venv
uv=$venv/uv/bin/uv
install=("$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --constraint constraints.txt)

if [[ $dry_run ]]; then quote cd "$(dirname "$0")/.."; fi
cd "$(dirname "$0")/.."
act python3 -m pip install --quiet --upgrade --target "$venv/uv" --constraint constraints.txt uv
act "$uv" venv --quiet --allow-existing --python "$(<.python-version)" "$venv"
act "${install[@]}" --reinstall-package plm-jax .
act "${install[@]}" "jax[$2]"
