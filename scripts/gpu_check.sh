#!/usr/bin/env bash
# Checks heldout on this machine's GPUs: see gpu_check.py, or pass --help.
# It uses .venv. To use an environment of your own, name its interpreter in HELDOUT_PYTHON.
set -eu
root=$(CDPATH='' cd "$(dirname "$0")/.." && pwd)
"$root/run.sh" test --version >&2 # sets up .venv, if that is what is used
export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
exec "${HELDOUT_PYTHON:-$root/.venv/bin/python}" "$root/scripts/gpu_check.py" "$@"
