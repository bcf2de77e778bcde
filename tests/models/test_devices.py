"""Cards and drivers, with stand-ins for nvidia-smi and for what torch reports; and precision."""

import sys
from pathlib import Path

import pytest
import torch
from support import finish

from heldout.models.devices import use_cuda

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    def set_up(name, driver, capability, build="13.0"):
        smi = Path("bin/nvidia-smi")
        smi.parent.mkdir()
        smi.write_text(f"#!/bin/sh\necho '{name}, {driver}.65.06, {capability}'\n")
        smi.chmod(0o755)
        monkeypatch.setenv("PATH", str(smi.parent.absolute()), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", build)
        for function, value in {
            "is_available": bool(build and driver >= 580),
            "device_count": 1,
            "get_arch_list": CUDA_13,
            "get_device_name": name,
            "get_device_capability": tuple(map(int, capability.split("."))),
        }.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)

    return set_up


@pytest.mark.parametrize(
    ("card", "phrases"),
    [
        (("Tesla V100", 580, "7.0"), ["no kernels for the Tesla V100", "-m pip install", "+cu126"]),
        (("A100", 535, "8.0"), ["driver 580 or newer", "has 535", "whl/cu126"]),
        (("A100", 470, "8.0"), ["upgrade the driver to 525"]),
        (("RTX 5090", 570, "12.0"), ["upgrade the driver to 580"]),
        (("Tesla K80", 580, "3.7"), ["knows of no build"]),
        (("H100", 580, "9.0", None), ["built without CUDA", "+cu130"]),
    ],
)
def test_a_card_that_cannot_work_is_named_with_the_fix(cli, trained, machine, card, phrases):
    machine(*card)
    assert cli("train", "trainer=gpu").refused(*phrases)
    assert not Path("runs").exists()
    assert cli("eval", trained["lstm"], "--device", "cuda").refused(*phrases)
    result = cli("eval", trained["lstm"])
    assert result.code == 0
    assert all(phrase in result.err for phrase in [*phrases, "runs on the CPU"])


@pytest.mark.parametrize("capability", ["7.5", "8.9", "10.3", "13.0"])
def test_a_card_that_works_is_used(machine, capability):
    machine("card", 580, capability)
    assert use_cuda(required=True)


def test_one_old_card_beside_a_good_one_is_to_be_hidden(cli, machine, monkeypatch):
    machine("GT 1030", 580, "6.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(6, 1), (12, 0)].__getitem__)
    assert cli("train", "trainer=gpu").refused("GT 1030", "CUDA_VISIBLE_DEVICES=5.")


def test_a_hidden_card_is_nobodys_fault(machine, monkeypatch):
    machine("A100", 535, "8.0")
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
