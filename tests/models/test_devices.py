"""GPUs that torch cannot use, with stand-ins for nvidia-smi and the driver; and precision."""

import os
import sys
import warnings
from pathlib import Path
from threading import Event, Thread

import pytest
import torch
from support import TINY, finish

import heldout
from heldout.models.devices import exact_float32, use_cuda
from heldout.runs.folder import Run

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
OLD_DRIVER, NEW_DRIVER = ("A100", 550, "8.0"), ("H100", 580, "9.0")


@pytest.fixture
def machine(monkeypatch):
    """Stands in for the driver underneath torch's own `is_available` and `device_count`.

    NVML counts a GPU whatever the driver's version, and the CUDA runtime refuses an old one.
    tests/gpu/test_old_driver.py checks the same against a real CUDA build.
    """

    def set_up(name, driver, capability, build="13.0", fault=None):
        smi = Path("bin/nvidia-smi")
        smi.parent.mkdir()
        smi.write_text(f"#!/bin/sh\necho '{name}, {driver}.65.06, {capability}'\n")
        smi.chmod(0o755)
        monkeypatch.setenv("PATH", str(smi.parent.absolute()), prepend=":")
        monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as importing Lightning does
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        fault = "The NVIDIA driver on your system is too old" if driver < 580 else fault

        def count_in_the_runtime():
            if fault:
                warnings.warn(f"CUDA initialization: {fault}", stacklevel=1)
            return 0 if fault else 1

        def start_cuda():
            raise RuntimeError(fault or "CUDA was started")

        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count_in_the_runtime, raising=False)
        monkeypatch.setattr(torch.cuda.random, "_lazy_init", start_cuda)
        monkeypatch.setattr(torch._C, "_accelerator_getDeviceIndex", start_cuda)
        if build:
            monkeypatch.setattr(
                torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda")
            )
        for function, value in {
            "_is_compiled": bool(build),
            "_device_count_nvml": 1,
            "get_arch_list": CUDA_13,
            "get_device_name": name,
            "get_device_capability": tuple(map(int, capability.split("."))),
        }.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)

    return set_up


@pytest.mark.parametrize(
    ("gpu", "phrases"),
    [
        (("Tesla V100", 580, "7.0"), ["Tesla V100", "-m pip install", "+cu126"]),
        (("A100", 535, "8.0"), ["too old", "whl/cu126"]),
        (("A100", 470, "8.0"), ["upgrade the driver to 525"]),
        (("RTX 5090", 570, "12.0"), ["too old", "whl/cu129"]),
        (("Tesla K80", 580, "3.7"), ["knows of no build"]),
        (("H100", 580, "9.0", None), ["built without CUDA", "+cu130"]),
        (("H100", 580, "9.0", "13.0", "Error 802"), ["Error 802"]),
    ],
)
def test_a_gpu_that_cannot_work_is_named_with_the_fix(machine, gpu, phrases):
    machine(*gpu)
    with pytest.raises(heldout.HeldoutError) as refusal:
        use_cuda(required=True)
    assert all(phrase in str(refusal.value) for phrase in phrases)
    assert not use_cuda(required=False)


@pytest.mark.parametrize(("hip", "phrase"), [(None, "without ROCm"), ("7.2", "/dev/kfd")])
def test_an_amd_gpu_that_cannot_work_is_named_with_the_fix(machine, monkeypatch, hip, phrase):
    machine(*NEW_DRIVER, build=None)
    Path("bin/nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
    monkeypatch.setattr("heldout.support.torch_builds._amd_targets", lambda: ["gfx942"])
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(heldout.HeldoutError, match=f"(?s){phrase}.*whl/rocm"):
        use_cuda(required=True)


def test_a_command_that_asks_for_such_a_gpu_is_refused(cli, trained, machine):
    machine(*OLD_DRIVER)
    assert cli("train", "trainer=gpu").refused("cu126")
    assert not Path("runs").exists()
    assert cli("eval", trained["lstm"], "--device", "cuda").refused("cu126")


def test_on_an_old_driver_each_command_warns_once_and_uses_the_cpu(cli, train, machine):
    machine(*OLD_DRIVER)
    Path("line.txt").write_text("the king\n")
    for result in [
        train("trainer.accelerator=auto", "out=run"),
        cli("score", "run", "line.txt"),
        cli("generate", "run", "--tokens", "5"),
    ]:
        assert result.code == 0
        assert result.err.count("runs on the CPU") == 1
    assert Run("run").record.training.device.startswith("cpu")


@pytest.mark.filterwarnings("error:CUDA initialization")
@pytest.mark.parametrize("gpu", [OLD_DRIVER, NEW_DRIVER], ids=["old driver", "new driver"])
def test_training_that_asks_for_the_cpu_never_starts_cuda(train, machine, gpu):
    machine(*gpu)
    assert "driver" not in train("trainer=cpu").err


@pytest.mark.parametrize(("gpu", "device"), [(OLD_DRIVER, "auto"), (NEW_DRIVER, "cpu")])
def test_dynamic_evaluation_on_the_cpu_never_starts_cuda(cli, trained, machine, gpu, device):
    machine(*gpu)
    Path("text.txt").write_text("the king\n" * 50)
    assert (
        cli("eval", trained["lstm"], "--text", "text.txt", "--adapt", "--device", device).code == 0
    )


@pytest.mark.parametrize("accelerator", ["auto", "cpu"])
def test_the_python_api_trains_on_an_old_driver_and_leaves_the_process_as_it_was(
    machine, text_file, accelerator
):
    machine(*OLD_DRIVER)
    before = dict(os.environ), torch.cuda.is_available
    job = [*TINY["lstm"], "data=custom", f"data.path={text_file}"]
    heldout.load(heldout.train(*job, f"trainer.accelerator={accelerator}")).evaluate("the king")
    assert (dict(os.environ), torch.cuda.is_available) == before


def test_under_run_sh_the_fix_is_a_command_for_run_sh(cli, machine, monkeypatch):
    machine(*OLD_DRIVER)
    monkeypatch.setenv("HELDOUT_COMMAND", "./run.sh")
    assert cli("train", "trainer=gpu").refused("HELDOUT_TORCH_INDEX=", "whl/cu126 ./run.sh")
    monkeypatch.setenv("HELDOUT_PYTHON", sys.executable)
    assert cli("train", "trainer=gpu").refused("-m pip install")


@pytest.mark.parametrize("capability", ["7.5", "8.9", "10.3", "13.0"])
def test_a_gpu_that_works_is_used(machine, capability):
    machine("GPU", 580, capability)
    assert use_cuda(required=True)


def test_the_advice_for_an_old_gpu_beside_a_new_one_is_to_hide_it(cli, machine, monkeypatch):
    machine("GT 1030", 580, "6.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(6, 1), (12, 0)].__getitem__)
    assert cli("train", "trainer=gpu").refused("GT 1030", "CUDA_VISIBLE_DEVICES")


def test_a_gpu_that_the_user_has_hidden_raises_no_error(machine, monkeypatch):
    machine(*OLD_DRIVER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not use_cuda(required=True)


SETTINGS_OF_A_USER = """
import sys, torch, heldout
from heldout.nets.head import Head
from torch.backends import cuda, cudnn, mkldnn

def read(*getters):
    found = []
    for getter in getters:
        try:
            found.append(getter())
        except RuntimeError:
            found.append("raises")
    return found

def state():
    leaves = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    older = torch.get_float32_matmul_precision, lambda: cuda.matmul.allow_tf32
    return [each.fp32_precision for each in leaves] + read(*older), read(lambda: cudnn.allow_tf32)

def spy(*arguments, forward=Head.forward):
    assert state()[0] == ["ieee"] * 6 + ["highest", False], state()
    return forward(*arguments)

Head.forward, model = spy, heldout.load(sys.argv[1])
expected = model.evaluate("the king")
for setting in [
    "cuda.matmul.fp32_precision = 'tf32'",
    "cudnn.rnn.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "cudnn.allow_tf32 = False",
]:
    exec(setting)
    before = state()
    assert model.evaluate("the king") == expected
    assert state() == before, (setting, before, state())
    if setting.startswith("torch.backends"):
        torch.backends.fp32_precision = "ieee"
        assert mkldnn.matmul.fp32_precision == "ieee", "it no longer follows its parent"
"""


def test_scoring_is_float32_under_a_users_settings_and_leaves_them_alone(trained):
    finish([sys.executable, "-c", SETTINGS_OF_A_USER, trained["lstm"]])


def test_threads_that_overlap_leave_torchs_settings_as_they_were():
    before, entered, left = torch.backends.cudnn.conv.fp32_precision, Event(), Event()

    def second():
        with exact_float32(torch.device("cpu")):
            entered.set()
            left.wait()

    with exact_float32(torch.device("cpu")):
        (thread := Thread(target=second)).start()
        entered.wait(0.1)
    left.set()
    thread.join()
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"
