"""Chooses the device for torch models, and explains why a GPU that is present cannot be used."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from heldout.support import torch_builds
from heldout.support.errors import HeldoutError, log, require
from heldout.support.torch_builds import GPU

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def choose_device(name: str = "auto") -> torch.device:
    """Returns the device that `--device` names. `auto` is a CUDA GPU if one works, else the CPU."""
    if name == "auto":
        return torch.device("cuda" if use_cuda(required=False) else "cpu")
    if name.startswith("cuda"):
        use_cuda(required=True)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise HeldoutError(f"There is no device {name} here. Use --device cpu.") from None


def use_cuda(required: bool) -> bool:
    """Returns whether torch can run on this machine's CUDA GPUs.

    A GPU that is present and unusable is an error if `required`, and otherwise a warning.
    """
    # torch's own warnings lack the fix, so they are shown only where the cause is unknown.
    with strict_cuda_check(), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            available = torch.cuda.is_available()
            problem = _missing_kernels() if available else None
            complaint = str(caught[0].message) if caught else ""
        except RuntimeError as error:
            available, complaint = False, str(error)
    if not available:
        problem = _why_cuda_does_not_start(complaint)
    if problem:
        require(not required, problem)
        log.warning("%s\nUntil then, this runs on the CPU.", problem)
    return available and not problem


@contextmanager
def strict_cuda_check() -> Iterator[None]:
    """Makes `torch.cuda.is_available()` ask the CUDA runtime, which rejects an old driver.

    Importing Lightning sets a variable under which that function only counts the GPUs.
    """
    before = os.environ.pop(_NVML_CHECK, None)
    try:
        yield
    finally:
        if before is not None:
            os.environ[_NVML_CHECK] = before


@contextmanager
def cuda_hidden(hide: bool) -> Iterator[None]:
    """Makes `torch.cuda.is_available()` false if `hide`, for work that belongs on the CPU.

    Lightning and torch's optimizers start CUDA whenever it is said to be available. That fails
    under an old driver, and takes memory on a GPU that works.
    """
    is_available = torch.cuda.is_available
    with warnings.catch_warnings():
        # A backward pass counts the GPUs. `use_cuda` reports a bad driver where that matters.
        warnings.filterwarnings("ignore", "CUDA initialization: ")
        torch.cuda.is_available = (lambda: False) if hide else is_available
        try:
            yield
        finally:
            torch.cuda.is_available = is_available


def _missing_kernels() -> str | None:
    """Returns a message if this build of torch has no kernels for one of the visible GPUs."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))

    def fits(major: int, minor: int) -> bool:
        # Binary code runs on later GPUs of its own generation, and PTX on all later GPUs.
        return not built or any(
            int(n) <= 10 * major + minor and (kind == "compute" or int(n) // 10 == major)
            for kind, n in built
        )

    capabilities = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    if not (unfit := [index for index, each in enumerate(capabilities) if not fits(*each)]):
        return None
    name, (major, minor) = torch.cuda.get_device_name(unfit[0]), capabilities[unfit[0]]
    every_gpu = ",".join(map(str, range(len(capabilities))))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu).split(",")
    if others := [gpu for gpu, each in zip(visible, capabilities, strict=False) if fits(*each)]:
        fix = f"Use only the other GPUs, with CUDA_VISIBLE_DEVICES={','.join(others)}."
    else:
        drivers = [gpu.driver for gpu in torch_builds.list_gpus()]
        fix = _fix([GPU(name, max(drivers, default=_oldest_driver()), 10 * major + minor)])
    return (
        f"torch {torch.__version__} has no kernels for the {name} "
        f"(compute capability {major}.{minor}). {fix}"
    )


def _why_cuda_does_not_start(complaint: str) -> str | None:
    """Returns a message if the machine has a GPU. `complaint` is what torch said, if anything."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    gpus, version = torch_builds.list_gpus(), torch.__version__
    if gpus and torch.version.cuda is None:
        cause = "is built without CUDA"
    elif gpus and gpus[0].driver < _oldest_driver():
        cause = f"needs NVIDIA driver {_oldest_driver()} or newer, and this machine has "
        cause += str(gpus[0].driver)
    elif complaint:
        return f"torch {version} cannot start CUDA. Check the NVIDIA driver. It says: {complaint}"
    else:
        return None
    return f"torch {version} cannot use the {gpus[0].name}: it {cause}. {_fix(gpus)}"


def _oldest_driver() -> int:
    """Returns the oldest driver that runs the installed torch, or 0 if that is unknown."""
    prefix = "cu" + str(torch.version.cuda).partition(".")[0]  # it depends on CUDA's major version
    builds = torch_builds.CUDA_BUILDS
    return next((builds[name].oldest_driver for name in builds if name.startswith(prefix)), 0)


def _fix(gpus: list[GPU]) -> str:
    """Returns advice on how to get a build of torch that runs on these GPUs."""
    if (build := torch_builds.best_build(gpus)) == "cpu":
        return torch_builds.why_no_build_fits(gpus[0])
    command = torch_builds.install_command(build, torch.__version__.partition("+")[0])
    return f"This installs a build that fits:\n  {command}"
