"""The builds of torch, and which of them fits this machine's NVIDIA GPUs and driver.

scripts/set_up_venv.py imports this before anything is installed, so it may use only the standard
library.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class GPU:
    """An NVIDIA GPU, its driver's major version, and its compute capability (86 for 8.6)."""

    name: str
    driver: int
    capability: int


@dataclass(frozen=True)
class Build:
    """A CUDA build of torch: the oldest driver it runs on, and the GPUs it has kernels for."""

    oldest_driver: int
    capabilities: range

    def fits(self, gpu: GPU) -> bool:
        return gpu.driver >= self.oldest_driver and gpu.capability in self.capabilities


# The first that fits is preferred. Check both constants when the pin of torch changes.
CUDA_BUILDS = {"cu130": Build(580, range(75, 130)), "cu126": Build(525, range(50, 100))}
PYPI_BUILD = "cu130"  # what PyPI serves on Linux, under a version with no suffix


def list_gpus() -> list[GPU]:
    """Returns the GPUs that nvidia-smi lists, and none if it is missing or fails."""
    # Older drivers reject the query for the compute capability. Their GPUs are taken for Turing.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listing = subprocess.check_output(
                command, text=True, stderr=subprocess.DEVNULL, timeout=20
            )
        except (OSError, subprocess.SubprocessError):
            continue
        rows = re.findall(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+)\.(\d))?", listing, re.MULTILINE)
        return [
            GPU(name, int(driver), int(major + minor or 75)) for name, driver, major, minor in rows
        ]
    return []


def best_build(gpus: Sequence[GPU]) -> str:
    """Returns the name of the CUDA build that fits the most GPUs, or "cpu" if none fits any."""
    fitted = {name: sum(map(build.fits, gpus)) for name, build in CUDA_BUILDS.items()}
    return max(fitted, key=fitted.__getitem__) if any(fitted.values()) else "cpu"


def why_no_build_fits(gpu: GPU) -> str:
    """Returns a sentence for a GPU that no CUDA build fits, with the fix if there is one."""
    drivers = [b.oldest_driver for b in CUDA_BUILDS.values() if gpu.capability in b.capabilities]
    if drivers:
        return f"No build of torch fits: upgrade the driver to {min(drivers)} or newer."
    return "heldout knows of no build of torch that runs on this GPU."


def index_of(build: str) -> str:
    """Returns the address of the package index that has this build."""
    root = os.environ.get("HELDOUT_TORCH_MIRROR") or "https://download.pytorch.org/whl"
    return f"{root.rstrip('/')}/{build}"


def install_command(build: str, version: str) -> str:
    """Returns the shell command that installs this build, in run.sh's .venv or the user's own."""
    index = shlex.quote(index_of(build))
    if (run_sh := os.environ.get("HELDOUT_COMMAND")) and not os.environ.get("HELDOUT_PYTHON"):
        return f"HELDOUT_TORCH_INDEX={index} {shlex.quote(run_sh)} --help"
    python = shlex.quote(sys.executable)
    return f"{python} -m pip install torch=={version}+{build} --index-url {index}"
