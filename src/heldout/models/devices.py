"""Where torch models run, and why not on a GPU that the machine has."""

import os
import re
import shlex
import subprocess
import sys
import warnings

import torch

from heldout.support.errors import HeldoutError, log, require

# torch's builds: the oldest driver, and the compute capabilities that each has kernels for.
_BUILDS = {"cu130": (580, range(75, 130)), "cu126": (525, range(50, 100))}
_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if use_cuda(required=False) else "cpu")
    if name.startswith("cuda"):
        use_cuda(required=True)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise HeldoutError(f"There is no device {name} here. Use --device cpu.") from None


def use_cuda(required: bool) -> bool:
    """Whether a CUDA card works. One that is there and does not is an error, or a warning."""
    with warnings.catch_warnings(action="ignore"):  # torch's own say the same, without the fix
        available = torch.cuda.is_available()
        problem = _old_card() if available else _unseen_card()
    if problem:
        require(not required, problem)
        log.warning("%s\nUntil then, this runs on the CPU.", problem)
    return available and not problem


def _old_card() -> str | None:
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))

    def fits(major: int, minor: int) -> bool:
        # Binary code runs on later cards of its own generation, and PTX on all later cards.
        return not built or any(
            int(n) <= 10 * major + minor and (kind == "compute" or int(n) // 10 == major)
            for kind, n in built
        )

    cards = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    if not (unfit := [index for index, card in enumerate(cards) if not fits(*card)]):
        return None
    major, minor = cards[unfit[0]]
    fix = _fix(next(iter(_listed_cards()), ("", None, None))[1], 10 * major + minor)
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards))))).split(",")
    if others := [name for name, card in zip(names, cards, strict=False) if fits(*card)]:
        fix = f"Use only the other cards, with CUDA_VISIBLE_DEVICES={','.join(others)}."
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(unfit[0])} "
        f"(compute capability {major}.{minor}). {fix}"
    )


def _unseen_card() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (cards := _listed_cards()):
        return None
    name, driver, capability = cards[0]
    if torch.version.cuda is None:
        cause = "is built without CUDA"
    elif driver < (needed := _OLDEST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)):
        cause = f"needs NVIDIA driver {needed} or newer, and this machine has {driver}"
    else:
        return None
    return (
        f"torch {torch.__version__} cannot use the {name}: it {cause}. {_fix(driver, capability)}"
    )


def _listed_cards() -> list[tuple[str, int, int | None]]:
    """Each card's name, driver and compute capability. Older drivers cannot tell the last."""
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listing = subprocess.check_output(
                command, text=True, stderr=subprocess.DEVNULL, timeout=20
            )
        except (OSError, subprocess.SubprocessError):
            continue
        rows = re.findall(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+)\.(\d))?", listing, re.MULTILINE)
        return [(name, int(driver), int(a + b) if a else None) for name, driver, a, b in rows]
    return []


def _fix(driver: int | None, capability: int | None) -> str:
    version = torch.__version__.partition("+")[0]
    for build, (oldest, capabilities) in _BUILDS.items():
        if (driver or oldest) >= oldest and (capability or 75) in capabilities:
            return (
                f"This installs a build that fits:\n  {shlex.quote(sys.executable)} -m pip install "
                f"torch=={version}+{build} --index-url https://download.pytorch.org/whl/{build}"
            )
    needed = [oldest for oldest, fits in _BUILDS.values() if (capability or 75) in fits]
    if needed:
        return f"No build of it fits: upgrade the driver to {min(needed)} or newer."
    return "heldout knows of no build of it that runs on this card."
