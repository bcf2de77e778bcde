"""Installs one part of .venv (base, an extra, or a build of torch) and stamps it, for run.sh."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PINS = "scripts/constraints.txt"


def pip(*arguments: str) -> int:
    command = [PYTHON, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.call(command, cwd=ROOT)


def pip_install(target: str) -> int:
    return pip("install", "-c", PINS, "-e", target)


def install_torch_from(index: str) -> int:
    """Only its own pin applies: such an index has few versions of what torch needs."""
    [pin] = [line for line in (ROOT / PINS).read_text().split() if line.startswith("torch==")]
    # One build satisfies the pin as well as another, so pip would keep the one that is there.
    status = pip("download", "--no-deps", "--dest", str(VENV / "wheels"), "--index-url", index, pin)
    status = status or pip("uninstall", "--yes", "torch")
    links = ["--find-links", str(VENV / "wheels")]
    status = status or pip("install", *links, "--index-url", index, pin)
    shutil.rmtree(VENV / "wheels", ignore_errors=True)
    return status


def unsupported_system() -> str | None:
    """Where the pinned torch has no wheel."""

    def below(version: str, oldest: tuple[int, ...]) -> bool:
        return tuple(map(int, version.split("."))) < oldest

    if mac := platform.mac_ver()[0]:
        if platform.machine() != "arm64":
            return "an Intel Mac, or a Python built for one"
        return f"macOS {mac} (it needs 14)" if below(mac, (14,)) else None
    library, version = platform.libc_ver()
    old = library == "glibc" and below(version, (2, 28))
    return f"glibc {version} (it needs 2.28)" if old else None


def set_up(version: str, part: str) -> None:
    base, stamp = (VENV / f"ready-{version}-{name}" for name in ("base", part))
    index = os.environ.get("HELDOUT_TORCH_INDEX")
    if not (base.exists() and PYTHON.exists()):
        if not index and (system := unsupported_system()):
            fail(
                f"The pinned torch has no wheel for {system}. Make an environment with torch 2.11 "
                "or newer, run `pip install .` in it, and name its interpreter in HELDOUT_PYTHON."
            )
        # pip cannot tell a half-written package from a whole one, so nothing unstamped is reused.
        print(f"==> Setting up {VENV}. This happens once, and takes a few minutes.", flush=True)
        creator = Path(sys.executable).resolve()  # with .venv active, that link is about to go
        shutil.rmtree(VENV, ignore_errors=True)
        if subprocess.call([creator, "-m", "venv", VENV]):
            fail("Python could not make a virtual environment. On Debian, install python3-venv.")
        if (index and install_torch_from(index)) or pip_install("."):
            fail("The install failed (see above). Check the network, and run this again.")
        base.touch()
        if part.startswith("torch-"):
            stamp.touch()
    if not stamp.exists() and part.startswith("torch-") and index:
        base.unlink()
        for other in VENV.glob("ready-*-torch-*"):
            other.unlink()
        if install_torch_from(index):
            fail(f"torch could not be installed from {index} (see above).")
        base.touch()
        stamp.touch()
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
