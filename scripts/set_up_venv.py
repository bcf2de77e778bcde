"""Installs one part of .venv for run.sh, and writes a stamp file to say that the part is ready.

A part is `base`, an extra such as `hf`, or `torch-N` for the index in HELDOUT_TORCH_INDEX. The
stamp of `base` is absent while pip runs, so the run after an interruption checks every package.

It uses pip and not uv, which ignores pip's settings and so fails behind a mirror.
"""

import csv
import fcntl
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from heldout.support import machine, torch_builds  # noqa: E402

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
CLAIM = VENV / "managed-by-run.sh"
PINS = "scripts/constraints.txt"
# A cluster gets the first build for which it names a GPU: Blackwell, one before Turing, only
# AMD's, or any other. Builds for CUDA 12 run on the most drivers.
CLUSTER_BUILDS = [
    ("cu129", r"(?<![a-z])g?b[123]00(?!\d)|blackwell|rtx.?(50[6-9]0|pro)"),
    ("cu126", r"(?<![a-z])(tesla)?([vp]100|p40)(?!\d)|gtx.?10|1080|volta|pascal"),
    (torch_builds.ROCM_BUILD, r"\A(.*(mi[123]\d\d|instinct|gfx\d).*\n?)+\Z"),
    ("cu129", ""),
]


def set_up(version: str, part: str) -> None:
    base, stamp = (VENV / f"ready-{version}-{name}" for name in ("base", part))
    if stamp.exists() and PYTHON.exists():  # another process did it while this one waited
        return
    if part == "base":
        set_up_base()
    elif part.startswith("torch-"):
        set_up_chosen_torch(part, base)
    else:
        set_up(version, "base")
        say(f"Adding the {part} extra to {VENV}.")
        base.unlink()
        added = pip("install", "-c", PINS, "-e", f".[{part}]")
        base.touch()
        if not added:
            fail(f"The {part} extra could not be installed (see above). Check the network.")
    stamp.touch()


def set_up_base() -> None:
    """Installs heldout and its dependencies, and keeps every package that is already right."""
    prepare_venv()
    for stamp in VENV.glob("ready-*"):
        if "-torch-" not in stamp.name:
            stamp.unlink()
    index, wanted = os.environ.get("HELDOUT_TORCH_INDEX"), None
    if not has_pinned_torch():
        if index:
            if not (install_torch_from(index) and install_torchs_dependencies(index)):
                fail(f"torch could not be installed from {index} (see above).")
        else:
            remove_torch_stamps()
            wanted = choose_build()
            install_build(wanted)
    if not pip("install", "-c", PINS, "-e", "."):
        fail("The install failed (see above). Check the network and pip's settings.")
    build = installed_build()
    say(f"Ready, with the {build} build of torch {pinned_torch()}.")
    if wanted and wanted != build:
        command = torch_builds.install_command(wanted, pinned_torch())
        say(f"The {wanted} build suits this machine better. This installs it:\n  {command}")


def set_up_chosen_torch(part: str, base: Path) -> None:
    """Installs torch from HELDOUT_TORCH_INDEX, unless .venv already has that build."""
    index = os.environ["HELDOUT_TORCH_INDEX"]
    was_ready = base.exists() and PYTHON.exists()
    if not was_ready:
        prepare_venv()
    base.unlink(missing_ok=True)  # run.sh sets up the base next, which checks the dependencies
    same_build = any(VENV.glob(f"ready-*-{part}")) or installed_build() == Path(index).name
    if not (has_pinned_torch() and same_build):
        say(f"Installing torch from {index}, as HELDOUT_TORCH_INDEX asks.")
        if not install_torch_from(index):
            if was_ready:
                base.touch()
            fail(f"torch could not be installed from {index} (see above).")
    remove_torch_stamps()
    if not install_torchs_dependencies(index):
        fail("torch's dependencies could not be installed (see above). Check the network.")


def prepare_venv() -> None:
    """Makes .venv, or readies the existing one for an update in place. It is never deleted."""
    if not is_free_to_change():
        fail(
            f"run.sh did not set up {VENV}, so it changes nothing there. To use that environment "
            f"as it is, set HELDOUT_PYTHON={shlex.quote(str(PYTHON))}. Otherwise move it away."
        )
    is_new = not PYTHON.exists()
    if is_new and not os.environ.get("HELDOUT_TORCH_INDEX") and (system := unsupported_system()):
        fail(
            f"The pinned torch has no wheel for {system}. Make an environment with torch 2.11 "
            "or newer, run `pip install .` in it, and name its interpreter in HELDOUT_PYTHON."
        )
    VENV.mkdir(exist_ok=True)
    CLAIM.touch()
    if is_new:
        say(f"Setting up {VENV}. This happens once, and takes a few minutes.")
        for link in VENV.glob("bin/python*"):  # venv would keep those to a Python that is gone
            if link.is_symlink():
                link.unlink()
        subprocess.call([Path(sys.executable).resolve(), "-m", "venv", VENV])
    else:
        say(f"Bringing {VENV} up to date.")
    has_pip = PYTHON.exists() and python("-c", "import pip", stderr=subprocess.DEVNULL)
    if not (has_pip or (PYTHON.exists() and python("-m", "ensurepip"))):
        fail(f"Python could not put pip into {VENV} (see above). On Debian, install python3-venv.")
    pip_settings()
    forget_half_written_packages()
    follow_moved_checkout()


def is_free_to_change() -> bool:
    """Returns whether .venv is run.sh's own, or holds nothing that an install could replace."""
    if CLAIM.exists() or any(VENV.glob("ready-*")):
        return True
    if not PYTHON.exists():
        return not os.path.lexists(VENV) or (VENV.is_dir() and not any(VENV.iterdir()))
    packages = VENV.glob("lib/python*/site-packages/*-info")
    return all(each.name.startswith(("pip-", "setuptools-", "wheel-")) for each in packages)


def forget_half_written_packages() -> None:
    """Removes the metadata of each incomplete package, which pip would take for installed."""
    for info in installed("*"):
        # pip writes INSTALLER after the package's files, and RECORD lists them.
        whole = (info / "INSTALLER").exists() and (info / "RECORD").exists()
        if whole:
            rows = csv.reader((info / "RECORD").read_text("utf-8").splitlines())
            files = [row[0] for row in rows if row and not row[0].endswith(".pyc")]
            whole = all((info.parent / file).exists() for file in files)
        if not whole:
            shutil.rmtree(info)


def follow_moved_checkout() -> None:
    """Rewrites the absolute path in .venv's scripts, if the checkout was moved or copied."""
    settings = VENV / "pyvenv.cfg"
    made_at = settings.exists() and re.search(rb" -m venv (/.+)", settings.read_bytes())
    if made_at and made_at[1] != bytes(VENV):
        for file in [*(VENV / "bin").iterdir(), settings]:
            if file.is_file() and not file.is_symlink() and b"\0" not in file.read_bytes():
                file.write_bytes(file.read_bytes().replace(made_at[1], bytes(VENV)))


def unsupported_system() -> str | None:
    """Returns a description of this system if the pinned torch has no wheel for it."""

    def below(version: str, oldest: tuple[int, ...]) -> bool:
        return tuple(map(int, version.split("."))) < oldest

    if mac := platform.mac_ver()[0]:
        if platform.machine() != "arm64":
            return "an Intel Mac, or a Python built for one"
        return f"macOS {mac} (it needs 14)" if below(mac, (14,)) else None
    library, version = platform.libc_ver()
    old = library == "glibc" and below(version, (2, 28))
    return f"glibc {version} (it needs 2.28)" if old else None


def choose_build() -> str:
    """Returns the name of the build of torch that fits this machine, and prints the reason."""
    if platform.mac_ver()[0]:
        say("Choosing the macOS build of torch, which serves both the CPU and Apple's GPU.")
        return "macOS"
    gpus = torch_builds.list_gpus()
    build, found = torch_builds.best_build(gpus), "Found no GPU that torch supports."
    if gpus:
        found = f"Found {' and '.join(dict.fromkeys(gpu.name for gpu in gpus))}"
        found += f", with driver {gpus[0].driver}." if gpus[0].driver else "."
        found += f" {torch_builds.why_no_build_fits(gpus[0])}" if build == "cpu" else ""
    # A login node sees no driver, only the resources and features of SLURM's nodes.
    elif nodes := re.findall(r".*gpu.*", machine.output_of("sinfo", "--noheader", "-o", "%G %f")):
        names = "\n".join(nodes).lower()
        build = next(build for build, name in CLUSTER_BUILDS if re.search(name, names))
        found = "Found no GPU here, but SLURM has nodes with GPUs."
    say(f"{found} Choosing the {build} build of torch.")
    return build


def install_build(build: str) -> None:
    """Installs that build of torch if it can be had. If not, pip later takes whichever it finds."""
    if build == "macOS":
        return
    exact = f"torch=={pinned_torch()}+{build}"
    on_pypi = f"torch==={pinned_torch()}"  # with two equals signs, a +cpu build would match too
    if has_pip_setting(r"(extra-)?index-url='[^']") or uses_no_index():
        say("pip is set to a package index of your own, so no other is contacted.")
        for requirement in [exact, on_pypi] if build == torch_builds.PYPI_BUILD else [exact]:
            if pip("install", "--no-deps", requirement, stderr=subprocess.DEVNULL):
                return
    elif build == torch_builds.PYPI_BUILD:
        pip("install", "--no-deps", on_pypi)
    else:
        index, impatient = torch_builds.index_of(build), ["--timeout=6", "--retries=1"]
        if not install_torch_from(index, *impatient):
            say(f"Could not get torch from {index}, so it comes from PyPI.")
        elif build != "cpu":
            install_torchs_dependencies(index, *impatient)


def uses_no_index() -> bool:
    return has_pip_setting(r"no-index='(1|y|yes|t|true|on)'")


def has_pip_setting(pattern: str) -> bool:
    """Returns whether one of pip's settings, from its variables or its files, matches a regex."""
    return bool(re.search(rf"^[^=]+\.{pattern}", pip_settings(), re.MULTILINE | re.IGNORECASE))


@functools.cache
def pip_settings() -> str:
    # With PIP_QUIET set, pip would list nothing.
    command, environment = [PYTHON, "-m", "pip", "config", "list"], os.environ | {"PIP_QUIET": "0"}
    listing = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        fail(f"pip cannot read its settings. Correct them, and run this again.\n{listing.stdout}")
    return listing.stdout


def install_torch_from(index: str, *options: str) -> bool:
    """Replaces torch by the build on that index. The old one stays if the download fails."""
    # Every build satisfies the pin, so without being forced pip would keep the one that is there.
    replace = ["install", "--force-reinstall", "--no-deps", "--index-url", index, *options]
    # pip's own settings could supply another build. It ignores an empty variable, so each of these
    # gets a harmless value instead.
    harmless = {"PIP_NO_INDEX": "0", "PIP_EXTRA_INDEX_URL": index, "PIP_FIND_LINKS": ".venv"}
    if not pip(*replace, f"torch=={pinned_torch()}", env=os.environ | harmless):
        return False
    # The packages for CUDA 12, CUDA 13 and ROCm overwrite each other's files.
    leftovers = [e.name.partition("-")[0] for e in installed("nvidia_*") + installed("triton*")]
    return not leftovers or pip("uninstall", "--yes", *leftovers)


def install_torchs_dependencies(index: str, *options: str) -> bool:
    """Installs what torch needs, some of which may be only on the index that it came from."""
    pin = f"torch=={pinned_torch()}"
    environment = os.environ | {"PIP_NO_INDEX": "0"}
    source = "--index-url" if uses_no_index() else "--extra-index-url"
    return pip("install", "-c", PINS, source, index, *options, pin, env=environment)


def remove_torch_stamps() -> None:
    for stamp in VENV.glob("ready-*-torch-*"):
        stamp.unlink()


def pinned_torch() -> str:
    [version] = re.findall(r"^torch==(\S+)", (ROOT / PINS).read_text("utf-8"), re.MULTILINE)
    return version


def installed(name: str) -> list[Path]:
    """Returns the metadata folders of the packages in .venv whose names match a glob pattern."""
    return list(site_packages().glob(f"{name}-*.dist-info"))


@functools.cache
def site_packages() -> Path:
    """Returns the folder of .venv's packages. An earlier Python may have left another beside it."""
    query = "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
    return Path(os.fsdecode(subprocess.check_output([PYTHON, "-c", query])))


def installed_torch() -> str:
    """Returns the version of torch in .venv, such as 2.13.0+cpu, or an empty string."""
    return next((info.stem.partition("-")[2] for info in installed("torch")), "")


def has_pinned_torch() -> bool:
    return installed_torch().partition("+")[0] == pinned_torch()


def installed_build() -> str:
    on_pypi = "macOS" if platform.mac_ver()[0] else torch_builds.PYPI_BUILD
    return installed_torch().partition("+")[2] or on_pypi


def pip(*arguments: str, **options: Any) -> bool:
    """Runs .venv's pip, and returns whether it succeeded."""
    return python("-m", "pip", "--disable-pip-version-check", *arguments, **options)


def python(*arguments: str, **options: Any) -> bool:
    status = subprocess.run([PYTHON, *arguments], cwd=ROOT, **options).returncode
    if status < 0:
        fail("pip was killed, perhaps for lack of memory. Run this again to carry on.")
    return status == 0


def say(message: str) -> None:
    print(f"==> {message}", flush=True)


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the tasks of a cluster job all arrive here at once
        try:
            set_up(*sys.argv[1:])
        except KeyboardInterrupt:
            fail("Interrupted. Run this again to carry on.")
