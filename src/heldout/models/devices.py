"""Chooses the device for torch models, and manages its precision and its memory."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import torch_builds
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log, require
from heldout.support.torch_builds import GPU

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# The fraction of free memory to use. The rest covers fragmentation and cuBLAS and cuDNN workspaces.
_USABLE_SHARE = 0.8
_WINDOW_TOO_LARGE = (
    "The GPU ran out of memory while scoring a single window of {tokens:,} tokens, so a "
    "smaller batch cannot help. Stop other programs that use this GPU, if there are any.\n"
    "In training, use a smaller model, a lower model.context or trainer=cpu. With a saved "
    "model, use --device cpu, or in eval and score a shorter --window."
)


def choose_device(name: str = "auto") -> torch.device:
    """Return the device that `--device` names. `auto` is a CUDA GPU if one works, else the CPU."""
    if name == "auto":
        return torch.device("cuda" if use_cuda(required=False) else "cpu")
    if name.startswith("cuda"):
        use_cuda(required=True)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise HeldoutError(f"There is no device {name} here. Use --device cpu.") from None


def use_cuda(required: bool) -> bool:
    """Return whether torch can run on this machine's CUDA GPUs.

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
    """Make `torch.cuda.is_available()` ask the CUDA runtime, which rejects an old driver.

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
    """Make `torch.cuda.is_available()` false if `hide`, for work that belongs on the CPU.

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


@contextmanager
def gradients_enabled(device: torch.device) -> Iterator[None]:
    """Let an optimizer learn on this device, even if the caller has turned gradients off."""
    with (
        cuda_hidden(device.type == "cpu"),  # or Adam would start CUDA, even on an old driver
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def _missing_kernels() -> str | None:
    """Return a message if this build of torch has no kernels for one of the visible GPUs."""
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
    """Return a message if the machine has a GPU. `complaint` is what torch said, if anything."""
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
    """Return the oldest driver that runs the installed torch, or 0 if that is unknown."""
    prefix = "cu" + str(torch.version.cuda).partition(".")[0]  # it depends on CUDA's major version
    builds = torch_builds.CUDA_BUILDS
    return next((builds[name].oldest_driver for name in builds if name.startswith(prefix)), 0)


def _fix(gpus: list[GPU]) -> str:
    """Return advice on how to get a build of torch that runs on these GPUs."""
    if (build := torch_builds.best_build(gpus)) == "cpu":
        return torch_builds.why_no_build_fits(gpus[0])
    command = torch_builds.install_command(build, torch.__version__.partition("+")[0])
    return f"This installs a build that fits:\n  {command}"


def has_bfloat16(device_type: str) -> bool:
    """Return whether the hardware multiplies in bfloat16 itself, without torch's emulation."""
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    on_cpu = device_type == "cpu" and torch.backends.mkldnn.is_available()
    return on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Turn gradients, autocast and TF32 off, whatever training or the user has switched on."""
    backends: Any = torch.backends
    others = [
        getattr(each, op) for each in (backends.cudnn, backends.mkldnn) for op in ("conv", "rnn")
    ]
    with (
        matmul_precision("highest"),
        _ieee(others),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def matmul_precision(level: str) -> Iterator[None]:
    """Set the precision of float32 matrix products, and restore the user's settings afterwards.

    torch has a global switch for this and one for each backend. Reading the global one raises once
    a user has made them disagree.
    """
    backends: Any = torch.backends
    with _ieee([backends.cuda.matmul, backends.mkldnn.matmul]):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(level)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)


@contextmanager
def _ieee(switches: list[Any]) -> Iterator[None]:
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = "none"  # so that one which followed its parent still does
            if switch.fp32_precision != value:
                switch.fp32_precision = value


def free_gpu_bytes(device: torch.device) -> float:
    """Return the memory that new tensors can take on a CUDA GPU, and infinity on other devices."""
    if device.type != "cuda":
        return float("inf")
    # The driver counts the blocks that torch keeps for reuse as taken.
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


class BatchSplitter:
    """Scores a batch in parts that fit the free memory, and halves them if it still runs out.

    The rows of a batch are independent, so splitting changes the result only by rounding.
    """

    def __init__(self) -> None:
        # Running out lowers this for later batches too, so that they do not repeat the attempt.
        self._max_tokens = float("inf")

    def score(
        self,
        log_probs: Callable[[Ids, Ids, Mask], LogProbs],
        batch: tuple[Ids, Ids, Mask],
        device: torch.device,
        bytes_needed: Callable[[int, int], int],
    ) -> LogProbs:
        """Return `log_probs(*batch)`, where `batch` holds the inputs, targets and scored mask.

        `bytes_needed(rows, time)` estimates the peak memory of one call of `log_probs`.
        """
        inputs, targets, scored = batch
        (rows, time), usable = inputs.shape, _USABLE_SHARE * free_gpu_bytes(device)
        while rows > 1 and (rows * time > self._max_tokens or bytes_needed(rows, time) > usable):
            rows = (rows + 1) // 2
        results, done = [], 0
        while done < len(inputs):
            part = slice(done, done + rows)
            try:
                results.append(log_probs(inputs[part], targets[part], scored[part]))
                done += rows
            except RuntimeError as error:
                if not is_out_of_gpu_memory(error):
                    raise
                if rows == 1:
                    raise HeldoutError(_WINDOW_TOO_LARGE.format(tokens=time)) from None
                # The failed call's tensors are freed with `error`, before the next attempt.
                rows = (rows + 1) // 2
                self._max_tokens = rows * time
        return np.concatenate(results)
