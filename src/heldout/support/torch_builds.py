"""The builds of torch, and which of them fits this machine's GPUs and driver.

scripts/set_up_venv.py imports this before anything is installed, so it may use only the standard
library.
"""

import os
import platform
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from heldout.support.machine import output_of

# Each build's oldest driver, and the compute capabilities (86 for 8.6) that it has kernels for on
# x86-64. The first that fits is preferred. Check these constants when the pin of torch changes.
_CUDA_BUILDS = {"cu130": (580, range(75, 130)), "cu129": (570, range(75, 130))}
_CUDA_BUILDS |= {"cu126": (525, range(50, 100))}
PYPI_BUILD = "cu130"  # what PyPI serves on Linux, under a version with no suffix
ROCM_BUILD, _ROCM_TARGETS = "rocm7.2", r"gfx(?:908|90a|942|950|1030|110[012]|1151|120[01])\b"
_AMD_DRIVER = Path("/sys/class/kfd/kfd/topology/nodes")


class GPU(NamedTuple):
    name: str
    driver: int  # NVIDIA's major version
    builds: dict[str, int]  # those with kernels for it, and the oldest driver that each runs on


def list_gpus() -> list[GPU]:
    """Returns the GPUs that nvidia-smi lists, or else those of AMD's that torch can use."""
    # Older drivers reject the query for the compute capability. Their GPUs are taken for Ampere.
    query = "nvidia-smi", "--format=csv,noheader"
    listing = output_of(*query, "--query-gpu=name,driver_version,compute_cap")
    listing = listing or output_of(*query, "--query-gpu=name,driver_version")
    rows = re.findall(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+)\.(\d))?", listing, re.MULTILINE)
    gpus = [GPU(name, int(driver), _builds_for(int(a + b or 80))) for name, driver, a, b in rows]
    return gpus or [GPU(f"AMD {target}", 0, {ROCM_BUILD: 0}) for target in _amd_targets()]


def _builds_for(capability: int) -> dict[str, int]:
    if platform.machine() == "aarch64" and capability < 80:  # those builds begin with Ampere
        return {}
    return {name: driver for name, (driver, known) in _CUDA_BUILDS.items() if capability in known}


def _amd_targets() -> list[str]:
    """torch brings its own ROCm, so a machine may have only the kernel's driver and no rocminfo."""
    listing = output_of("rocminfo")  # it follows HSA_OVERRIDE_GFX_VERSION, and works under WSL
    for node in _AMD_DRIVER.glob("*/properties"):
        with suppress(OSError, IndexError):  # a job may not read those of GPUs that it lacks
            version = int(re.findall(r"gfx_target_version (\d+)", node.read_text())[0])
            listing += f" gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}"
    return re.findall(_ROCM_TARGETS, listing) if platform.machine() == "x86_64" else []


def best_build(gpus: Sequence[GPU]) -> str:
    """Returns the name of the build that fits the most GPUs, or "cpu" if none fits any."""
    fits = Counter(name for gpu in gpus for name, low in gpu.builds.items() if gpu.driver >= low)
    return fits.most_common(1)[0][0] if fits else "cpu"


def why_no_build_fits(gpu: GPU) -> str:
    """Returns a sentence for a GPU that no build fits, with the fix if there is one."""
    if gpu.builds:
        return f"No build of torch fits: upgrade the driver to {min(gpu.builds.values())} or newer."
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
