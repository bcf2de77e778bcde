#!/usr/bin/env bash
# Runs the GPU tests, the demo and the GPU benchmarks. Arguments go to scripts/benchmark.py.
# It uses .venv. To use an environment of your own, name its interpreter in HELDOUT_PYTHON.
set -eu
cd "$(dirname "$0")/.."
if [ -z "${HELDOUT_PYTHON-}" ]; then
  ./run.sh test --version
  HELDOUT_PYTHON=.venv/bin/python
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The demo comes first because it fails without a GPU, where the tests would only be skipped.
echo "==> Demo"
"$HELDOUT_PYTHON" -m heldout demo trainer=gpu "out=$scratch/demo"
echo "==> Tests"
"$HELDOUT_PYTHON" -m pytest -q -m gpu
echo "==> Benchmarks"
"$HELDOUT_PYTHON" scripts/benchmark.py gpu "$@"
echo "==> Passed in $SECONDS s"
