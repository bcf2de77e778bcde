#!/usr/bin/env bash
# Installs heldout as a user would, outside the checkout and with no pins but torch's. Then trains
# with each tokenizer and writes a report. The argument is what pip installs: by default a wheel of
# this checkout, or else a URL such as git+file://$PWD.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
if [ $# -eq 0 ]; then
  pip wheel --no-deps --wheel-dir dist "$root"
  set -- dist/*.whl
fi
pip install --no-compile "$(grep '^torch==' "$root/scripts/constraints.txt")" "$1"

export HELDOUT_CACHE=$scratch/cache
cat "$root"/docs/*.md >text.txt
for tokenizer in char word bpe; do
  venv/bin/heldout train data=custom data.path=text.txt "tokenizer=$tokenizer" \
    trainer=cpu trainer.max_steps=3 sample_tokens=5 "out=$tokenizer"
  venv/bin/heldout report "$tokenizer" --out "$tokenizer.html"
  grep -q '<svg' "$tokenizer.html"
done
echo "==> $1 installs, trains and reports."
