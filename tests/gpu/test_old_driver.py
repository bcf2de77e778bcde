"""A real CUDA 13 build of torch on a stand-in for driver 550, which is too old for it.

These tests are optional, since that build takes gigabytes. HELDOUT_TEST_CUDA_PYTHON names the
interpreter of an environment that has it and heldout's other dependencies.
"""

import os
from pathlib import Path

import pytest
from support import ROOT, TINY, finish, prose

PYTHON = os.environ.get("HELDOUT_TEST_CUDA_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="HELDOUT_TEST_CUDA_PYTHON is not set"),
]
JOB = ["data=custom", "data.path=short.txt"]
JOB += [each for each in TINY["transformer"] if not each.startswith("trainer.")]
WARNING = "cannot use this machine's GPU"
FROM_PYTHON = """
import os, sys, lightning, torch, heldout
assert torch.cuda.is_available(), "Lightning's import no longer makes torch trust an old driver"
before = dict(os.environ)
heldout.load(heldout.train(*sys.argv[1:])).adapting().evaluate("the king " * 50)
assert dict(os.environ) == before and torch.cuda.is_available()
"""


@pytest.fixture
def python():
    """Returns a function that runs that interpreter on the old driver, and returns its output."""
    Path("short.txt").write_text(prose(200))
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        finish(["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/gpu/old_driver.c"])
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 550.54.15, 8.0'\n")
    Path("nvidia-smi").chmod(0o755)
    unwanted = ("CUDA_VISIBLE_DEVICES", "PYTORCH_NVML_BASED_CUDA_CHECK")
    environment = {k: v for k, v in os.environ.items() if k not in unwanted}
    environment |= {"LD_LIBRARY_PATH": str(Path.cwd()), "PYTHONPATH": str(ROOT / "src")}
    environment["PATH"] = f"{Path.cwd()}:{environment['PATH']}"
    return lambda *arguments, code=0: finish([PYTHON, *arguments], code, env=environment)


def test_each_command_warns_once_and_uses_the_cpu(python):
    for command in [
        ["demo", *JOB, "out=run"],
        ["eval", "run", "--adapt"],
        ["score", "run", "short.txt"],
        ["generate", "run"],
    ]:
        output = python("-m", "heldout", *command)
        assert output.count(WARNING) == 1, output
        assert "UserWarning" not in output


@pytest.mark.parametrize("ranks", [1, 2])
def test_asking_for_the_cpu_needs_no_warning(python, ranks):
    output = python("-m", "heldout", "train", *JOB, "trainer=cpu", f"trainer.devices={ranks}")
    assert WARNING not in output
    assert "UserWarning" not in output


def test_asking_for_the_gpu_is_an_error(python):
    assert WARNING in python("-m", "heldout", "train", *JOB, "trainer=gpu", code=2)


def test_the_python_api_warns_and_leaves_the_process_as_it_was(python):
    assert WARNING in python("-c", FROM_PYTHON, *JOB)
