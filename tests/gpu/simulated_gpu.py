"""A simulated CUDA or MPS device, on which heldout's GPU code runs without one.

Values stay on the CPU, and each tensor's storage remembers the device that it claims to be on.
Operations are refused where a real device would refuse them. docs/gpus.md lists the limits.

As a script, it runs any heldout command: `python tests/gpu/simulated_gpu.py demo`. The variable
SIMULATED_GPU is `hopper` (the default), `turing` or `mps`, and SIMULATED_GPUS is their number.
"""

import os
import platform
import runpy
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

COMPUTE_CAPABILITIES = {"hopper": (9, 0), "turing": (7, 5)}  # Turing has no bfloat16
MEMORY = 16 << 30
# These accept tensors from different devices, or do no work on any.
UNCHECKED = {
    *("copy_", "backward", "device", "__set__", "_parse_to", "_has_compatible_shallow_copy_type"),
}


def simulated_device(tensor):
    """Returns the simulated device that holds this tensor, or None if it is on the CPU."""
    return getattr(tensor.untyped_storage(), "simulated_device", None)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class SimulatedGPU(TorchFunctionMode):
    """Intercepts every torch call, checks the devices of its tensors, and runs it on the CPU."""

    def __init__(self, device_type):
        super().__init__()
        self.type, self.current_index = device_type, 0
        self.largest_tensor = MEMORY  # in bytes; making a larger one runs out of memory
        self.largest_so_far = 0
        self.operations = set()  # the names of the functions that have run on the device
        self.dtypes = set()  # of those functions' results
        self.rnn_dtypes = set()  # of the inputs of recurrent layers, which decide if cuDNN runs
        # Like a real device, it has a random generator that the CPU's seed does not reach.
        self.generator = torch.Generator()
        self.generator.seed()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in UNCHECKED:
            return function(*args, **kwargs)
        if name == "__get__":
            return self.read_attribute(function, *args)
        if name == "__deepcopy__":
            return self.place(function(*args), simulated_device(args[0]))
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        device = self.common_device(name, args, kwargs)
        if kwargs.get("device") is not None and (device := self.resolve(kwargs["device"])):
            kwargs["device"] = "cpu"
        if device is None:
            return function(*args, **kwargs)
        self.refuse_what_a_gpu_would(name, args, kwargs)
        with self.own_generator(), self.autocast():
            result = self.place(function(*args, **kwargs), device)
        self.operations.add(name)
        if name in ("lstm", "gru"):
            self.rnn_dtypes.add(args[0].dtype)
        self.dtypes.update(tensor.dtype for tensor in tensors_in(result))
        return result

    def resolve(self, device):
        """Returns a device with its index filled in, or None unless it is of the simulated type."""
        device = torch.device(device)
        index = self.current_index if device.index is None else device.index
        return torch.device(self.type, index) if device.type == self.type else None

    def place(self, result, device):
        """Marks every tensor in `result` as being on `device`, unless that is None."""
        for tensor in tensors_in(result) if device else []:
            if self.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            if (size := tensor.untyped_storage().nbytes()) > self.largest_tensor:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self.largest_so_far = max(self.largest_so_far, size)
            tensor.untyped_storage().simulated_device = device
        return result

    def read_attribute(self, getter, tensor):
        attribute, device = getattr(getter.__self__, "__name__", ""), simulated_device(tensor)
        if device and attribute == "device":
            return device
        if device and attribute in ("is_cuda", "is_mps", "is_cpu"):
            return attribute == f"is_{self.type}"
        return self.place(getter(tensor), device) if attribute == "grad" else getter(tensor)

    def move(self, method, tensor, *args, copy=False, **kwargs):
        """Stands in for the methods `to`, `cpu` and `cuda` of a tensor."""
        named, dtype, *_ = (
            torch._C._nn._parse_to(*args, **kwargs) if method == "to" else (method, None)
        )
        if named == torch.device("meta"):
            return tensor.to(*args, **kwargs)
        source = simulated_device(tensor)
        if args and isinstance(args[0], torch.Tensor):
            target = simulated_device(args[0])
        else:
            target = source if named is None else self.resolve(named)
        return self.place(tensor.to(dtype or tensor.dtype, copy=copy or target != source), target)

    def common_device(self, name, args, kwargs):
        """Returns the simulated device of a call's tensors, and raises if they are on several."""
        tensors = tensors_in((args, kwargs))
        if name in ("__getitem__", "__setitem__") and simulated_device(args[0]):
            tensors = tensors_in((args[0], args[2:]))  # the indices may be on the CPU
        # A scalar on the CPU goes with any device.
        devices = {
            simulated_device(each) for each in tensors if each.ndim or simulated_device(each)
        }
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return next(iter(devices), None)

    def refuse_what_a_gpu_would(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.type} device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError(
                f"Expected a '{self.type}' device type for generator but found 'cpu'"
            )
        needs_cudnn_backward = name == "lstm" and self.type == "cuda" and torch.is_grad_enabled()
        if needs_cudnn_backward and not (kwargs["train"] if "train" in kwargs else args[6]):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

    @contextmanager
    def own_generator(self):
        """Makes random operations draw from the device's generator, and not from the CPU's."""
        cpu = torch.default_generator
        state = cpu.get_state()
        cpu.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(cpu.get_state())
            cpu.set_state(state)

    def autocast(self):
        """Returns a context in which the CPU's autocast follows that of the device."""
        if not torch.is_autocast_enabled(self.type):
            return ExitStack()
        return torch.autocast("cpu", torch.get_autocast_dtype(self.type))


def returning(value):
    return lambda *_, **__: value


def generator_functions(gpu):
    """Returns stand-ins for the functions of torch.cuda and torch.mps that reach the generator."""
    return {
        "manual_seed": gpu.generator.manual_seed,
        "get_rng_state": lambda *_: gpu.generator.get_state(),
        "set_rng_state": lambda state, *_: gpu.generator.set_state(state),
    }


def cuda_patches(gpu, kind, count):
    major, minor = COMPUTE_CAPABILITIES[kind]
    name = f"simulated {kind.title()} GPU"
    answers = {
        "is_available": True,
        "device_count": count,
        "get_arch_list": [f"sm_{major}{minor}"],
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=MEMORY
        ),
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        **dict.fromkeys(["_lazy_init", "empty_cache", "synchronize"]),
    }

    def set_device(device):
        gpu.current_index = torch.device(device).index

    yield mock.patch.multiple(
        torch.cuda,
        **{function: returning(answer) for function, answer in answers.items()},
        **generator_functions(gpu),
        manual_seed_all=gpu.generator.manual_seed,
        is_bf16_supported=lambda including_emulation=True: including_emulation or major >= 8,
        current_device=lambda: gpu.current_index,
        set_device=set_device,
    )
    if count > 1:  # gloo stands in for NCCL
        from lightning.pytorch.strategies import ddp

        connect = ddp._init_dist_connection

        def connect_with_gloo(environment, backend, device_id, **options):
            connect(environment, "gloo", **options)

        def barrier(*_, **__):
            if torch.distributed.is_initialized():
                torch.distributed.barrier()

        yield mock.patch.object(ddp, "_init_dist_connection", connect_with_gloo)
        yield mock.patch.multiple(
            ddp.DDPStrategy, determine_ddp_device_ids=returning(None), barrier=barrier
        )


def mps_patches(gpu):
    yield mock.patch.object(torch.cuda, "is_available", returning(False))
    yield mock.patch.object(torch.backends.mps, "is_available", returning(True))
    yield mock.patch.object(platform, "processor", returning("arm"))
    yield mock.patch.multiple(
        torch.mps,
        **generator_functions(gpu),
        empty_cache=returning(None),
        synchronize=returning(None),
        recommended_max_memory=returning(MEMORY),
        current_allocated_memory=returning(0),
        driver_allocated_memory=returning(0),
    )


def forget_whether_mps_is_available():
    if module := sys.modules.get("lightning.fabric.accelerators.mps"):
        module.MPSAccelerator.is_available.cache_clear()


@contextmanager
def simulated_gpu(kind="hopper", count=1, cudnn=92000):
    """Gives this process `count` GPUs of that kind, and yields their `SimulatedGPU`."""
    gpu = SimulatedGPU("mps" if kind == "mps" else "cuda")
    with ExitStack() as stack:
        for patch in mps_patches(gpu) if kind == "mps" else cuda_patches(gpu, kind, count):
            stack.enter_context(patch)
        # A GPU build of torch would otherwise ask the real driver in each optimizer step.
        stack.enter_context(mock.patch("torch.accelerator.current_accelerator", returning(None)))
        stack.enter_context(mock.patch("torch.backends.cudnn.is_acceptable", returning(False)))
        stack.enter_context(mock.patch("torch.backends.cudnn.version", returning(cudnn)))
        forget_whether_mps_is_available()
        stack.callback(forget_whether_mps_is_available)
        yield stack.enter_context(gpu)


if __name__ == "__main__":
    kind, count = os.environ.get("SIMULATED_GPU", "hopper"), os.environ.get("SIMULATED_GPUS", "1")
    with simulated_gpu(kind, int(count)) as gpu:
        try:
            runpy.run_module("heldout", run_name="__main__")
        finally:
            where = f"{gpu.type}:{gpu.current_index}"
            print(f"{len(gpu.operations)} torch functions ran on {where}", file=sys.stderr)
