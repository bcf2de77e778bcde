"""Installs one part of .venv (base, or an extra) and stamps it. run.sh calls this when needed."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def pip_install(target: str) -> int:
    pins = "scripts/constraints.txt"
    command = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-c", pins]
    return subprocess.call([*command, "-e", target], cwd=ROOT)


def set_up(version: str, part: str) -> None:
    base, stamp = (VENV / f"ready-{version}-{name}" for name in ("base", part))
    if not (base.exists() and PYTHON.exists()):
        # pip cannot tell a half-written package from a whole one, so nothing unstamped is reused.
        print(f"==> Setting up {VENV}. This happens once, and takes a few minutes.", flush=True)
        creator = Path(sys.executable).resolve()  # with .venv active, that link is about to go
        shutil.rmtree(VENV, ignore_errors=True)
        if subprocess.call([creator, "-m", "venv", VENV]):
            fail("Python could not make a virtual environment. On Debian, install python3-venv.")
        if pip_install("."):
            fail("The install failed (see above). Check the network, and run this again.")
        base.touch()
    if not stamp.exists():
        print(f"==> Adding the {part} extra to {VENV}.", flush=True)
        base.unlink()
        status = pip_install(f".[{part}]")
        if status >= 0:  # pip was not killed, so what worked before still works
            base.touch()
        if status:
            fail(f"The {part} extra could not be installed (see above). Check the network.")
        stamp.touch()
    print("==> Ready.", flush=True)


def fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the tasks of a cluster job all arrive here at once
        try:
            set_up(*sys.argv[1:])
        except KeyboardInterrupt:
            fail("Interrupted. The next run sets up afresh.")
