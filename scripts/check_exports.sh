#!/usr/bin/env bash
# Runs the exports' tests with the oldest and the newest transformers that pyproject.toml allows, or
# with the versions given as arguments. Each is installed in a temporary folder, with accelerate for
# the test of Trainer. The tests that need KenLM run if `import kenlm` works, and those of GGUF if
# llama.cpp's programs are on the PATH (conda-forge has them, as the package llama.cpp).
set -eu
cd "$(dirname "$0")/.."
python=${HELDOUT_PYTHON:-.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

allowed=$(sed -n 's/^hf = .*"transformers\(>=[^"]*\)".*/\1/p' pyproject.toml)
oldest=${allowed%%,*}
requirements=("==${oldest#>=}" "$allowed")
if [ $# -gt 0 ]; then
  requirements=("${@/#/==}")
fi

install() { "$python" -m pip install --quiet --disable-pip-version-check --target "$@"; }
install "$scratch/accelerate" --no-deps accelerate psutil # with them it would bring its own torch
export PYTHONPATH=$scratch/transformers:$scratch/accelerate${PYTHONPATH:+:$PYTHONPATH}
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # a plugin may belong to a package that an older one hides
for requirement in "${requirements[@]}"; do
  rm -rf "$scratch/transformers"
  # An old transformers fails on importing the newer `kernels` that the environment may hold.
  # The extra that brings the right one has had two names.
  install "$scratch/transformers" --no-warn-conflicts "transformers[kernels,hub-kernels]$requirement"
  "$python" -c 'import transformers; print("==> transformers", transformers.__version__)'
  "$python" -m pytest -q -rs tests/analysis/export
done
