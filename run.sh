#!/usr/bin/env bash
# Prepares .venv when needed, then runs `heldout "$@"`, or `test` or `check`. Works in bash 3.2.
# HELDOUT_PYTHON names the interpreter of an environment of your own, which is then used as it is.
# .venv gets the build of torch that fits the GPU, or the one on the index in HELDOUT_TORCH_INDEX.
set -e

self=$0
while [ -L "$self" ]; do
  target=$(readlink "$self")
  case $target in /*) self=$target ;; *) self=$(dirname "$self")/$target ;; esac
done
root=$(CDPATH='' cd -P "$(dirname "$self")" && pwd)
bin=$root/.venv/bin
export HELDOUT_COMMAND=$0 # for the commands that messages suggest

parts=base
if [ -n "${HELDOUT_TORCH_INDEX-}" ]; then
  index=$(echo "$HELDOUT_TORCH_INDEX" | cksum)
  parts="torch-${index%% *} $parts"
fi
case ${1-} in test | check) parts="$parts dev" ;; esac
for argument in "$@"; do
  case $argument in
    hf:* | init_from=hf:* | tokenizer=pretrained) parts="$parts hf" ;;
    logger=*)
      case $argument in *tensorboard*) parts="$parts tensorboard" ;; esac
      case $argument in *wandb*) parts="$parts wandb" ;; esac
      ;;
    hydra/launcher=submitit*) parts="$parts submitit" ;;
  esac
done

# A part is ready once its stamp exists. Other pins, or a moved checkout, change the stamps' names,
# and .venv is then updated in place.
version=$({ echo "$root"; cat "$root/pyproject.toml" "$root/scripts/constraints.txt"; } | cksum)
version=${version%% *}

find_python() {
  set -- python3 python3.14 python3.13 python3.12 python3.11 python
  [ -z "${PYTHON-}" ] || set -- "$PYTHON"
  for name in "$@"; do
    if "$name" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "error: heldout needs Python 3.11 to 3.14. Install one, or name it with PYTHON=PATH." >&2
  return 2
}

interpreter=$bin/python
program=("$bin/heldout")
if [ -n "${HELDOUT_PYTHON-}" ]; then
  if ! interpreter=$(command -v "$HELDOUT_PYTHON"); then
    echo "error: HELDOUT_PYTHON=$HELDOUT_PYTHON is not a program. Name a Python interpreter." >&2
    exit 2
  fi
  case $interpreter in /*) ;; *) interpreter=$PWD/$interpreter ;; esac
  export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
  program=("$interpreter" -P -m heldout)
  parts=
fi

for part in $parts; do
  if [ ! -e "$root/.venv/ready-$version-$part" ] || [ ! -x "$bin/python" ]; then
    python=$(find_python)
    "$python" "$root/scripts/set_up_venv.py" "$version" "$part" </dev/null >&2
  fi
done

case ${1-} in
  test)
    shift
    # The tests run from the checkout, so a relative folder has to be settled first.
    case ${HELDOUT_DATA:-/} in /*) ;; *) export HELDOUT_DATA=$PWD/$HELDOUT_DATA ;; esac
    cd "$root"
    if [ $# -eq 0 ] || [ "$*" = --slow ]; then
      if [ $# -eq 0 ]; then set -- -m "not slow"; else set -- -m slow; fi
      if [ -z "${HELDOUT_PYTHON-}" ]; then  # one process a core
        export OMP_NUM_THREADS=1
        set -- "$@" --numprocesses=logical --maxprocesses=4 --dist=worksteal
      fi
    fi
    exec "$interpreter" -m pytest "$@"
    ;;
  check)
    cd "$root"
    "$interpreter" -m ruff check .
    "$interpreter" -m ruff format --check .
    exec "$interpreter" -m mypy
    ;;
  *)
    exec "${program[@]}" "$@"
    ;;
esac
