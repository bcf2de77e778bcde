#!/usr/bin/env bash
# Prepares .venv when needed, then runs `heldout "$@"`, or `test` or `check`. Works in bash 3.2.
set -e

self=$0
while [ -L "$self" ]; do
  target=$(readlink "$self")
  case $target in /*) self=$target ;; *) self=$(dirname "$self")/$target ;; esac
done
root=$(CDPATH='' cd -P "$(dirname "$self")" && pwd)
bin=$root/.venv/bin

parts=base
case ${1-} in test | check) parts="$parts dev" ;; esac
for argument in "$@"; do
  case $argument in
    hf:*) parts="$parts hf" ;;
    logger=*)
      case $argument in *tensorboard*) parts="$parts tensorboard" ;; esac
      case $argument in *wandb*) parts="$parts wandb" ;; esac
      ;;
    hydra/launcher=submitit*) parts="$parts submitit" ;;
  esac
done

# A part is ready once its stamp exists. Other pins, or a moved checkout, call for other stamps.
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
    exec "$bin/python" -m pytest "$@"
    ;;
  check)
    cd "$root"
    "$bin/ruff" check .
    "$bin/ruff" format --check .
    exec "$bin/python" -m mypy
    ;;
  *)
    export HELDOUT_COMMAND=$0
    exec "$bin/heldout" "$@"
    ;;
esac
