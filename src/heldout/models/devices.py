"""Chooses the device for torch models, and manages its precision and its lack of memory."""

import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import torch_builds
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log, require

# torch's switches belong to the whole process, and two threads would restore each other's values.
_SETTINGS_LOCK = threading.RLock()
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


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
    """Return whether torch can run on this machine's GPUs. It calls AMD's CUDA GPUs too.

    A GPU that is present and unusable is an error if `required`, and otherwise a warning.
    """
    # torch says in a warning why CUDA does not start, such as a driver that is too old.
    with strict_cuda_check(), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            available = torch.cuda.is_available()
            cause = _missing_kernels() if available else " ".join(str(e.message) for e in caught)
        except RuntimeError as error:
            available, cause = False, str(error)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (available and not cause):
        return available
    gpus = torch_builds.list_gpus()
    if gpus and torch_builds.ROCM_BUILD in gpus[0].builds:
        access = "Check that you may use /dev/kfd, as the group `render` may."
        cause = cause or access if torch.version.hip else "It is built without ROCm."
    elif gpus and torch.version.cuda is None:
        cause = "It is built without CUDA."
    if cause:
        problem = f"torch {torch.__version__} cannot use this machine's GPU. {cause}\n{_fix(gpus)}"
        require(not required, problem)
        log.warning("%s\nUntil then, this runs on the CPU.", problem)
    return False


def _missing_kernels() -> str | None:
    """Return a sentence if this build of torch has no kernels for one of the visible GPUs."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        # Binary code runs on later GPUs of its own generation, and PTX on all later GPUs.
        usable = [int(n) for kind, n in built if kind == "compute" or int(n) // 10 == major]
        if built and not any(n <= 10 * major + minor for n in usable):
            name = torch.cuda.get_device_name(index)
            return f"It has no kernels for the {name}, which CUDA_VISIBLE_DEVICES can hide."
    return None


def _fix(gpus: list[torch_builds.GPU]) -> str:
    if not gpus:
        return "Check the GPU's driver."
    if (build := torch_builds.best_build(gpus)) == "cpu":
        return torch_builds.why_no_build_fits(gpus[0])
    command = torch_builds.install_command(build, torch.__version__.partition("+")[0])
    return f"This installs the build of torch that fits this machine:\n  {command}"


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


def has_bfloat16(device_type: str) -> bool:
    """Return whether the hardware multiplies in bfloat16 itself, without torch's emulation."""
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    on_cpu = device_type == "cpu" and torch.backends.mkldnn.is_available()
    return on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def training_products(device_type: str) -> AbstractContextManager[None]:
    """Take the fastest float32 matrix products that suit training: TF32 on a GPU, and oneDNN's.

    MKL, the default, leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast.
    "medium" selects oneDNN, and allows it bfloat16, which it takes only on a processor with AMX.
    """
    is_exact = has_bfloat16("cpu") and not torch.cpu.get_capabilities().get("amx_bf16")
    levels = {"cuda": "high", "cpu": "medium" if is_exact else "highest"}
    return matmul_precision(levels.get(device_type, "highest"))


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Turn gradients, autocast and TF32 off, whatever training or the user has switched on."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with (
        _SETTINGS_LOCK,
        matmul_precision("highest"),
        _ieee([cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn]),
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


class BatchSplitter:
    """Scores a batch in parts, which it halves whenever the GPU runs out of memory.

    The rows of a batch are independent, so splitting changes the result only by rounding.
    """

    _max_tokens = sys.maxsize  # running out lowers this for later batches too

    def score(
        self, log_probs: Callable[..., LogProbs], inputs: Ids, targets: Ids, scored: Mask
    ) -> LogProbs:
        results, done, time = [], 0, inputs.shape[1]
        while done < len(inputs):
            rows = min(len(inputs) - done, max(1, self._max_tokens // time))
            part = slice(done, done + rows)
            try:
                results.append(log_probs(inputs[part], targets[part], scored[part]))
                done += rows
            except RuntimeError as error:
                if not is_out_of_gpu_memory(error):
                    raise
                require(
                    rows > 1,
                    f"The GPU has too little free memory to score a window of {time:,} tokens. In "
                    "training, use a smaller model, a lower model.context or trainer=cpu. With a "
                    "saved model, use --device cpu or a shorter --window.",
                )
                # The failed call's tensors are freed with `error`, before the next attempt.
                self._max_tokens = (rows + 1) // 2 * time
        return np.concatenate(results)
