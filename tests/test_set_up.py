"""run.sh's set-up of .venv, with real pip, tiny stand-in wheels and package indexes on loopback."""

import io
import os
import platform
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from support import ROOT, finish, started, wait_for

from heldout.support.torch_builds import best_build, list_gpus

A100_ON_AN_OLD_DRIVER = "NVIDIA A100, 550.54.15, 8.0"
H100 = "NVIDIA H100, 580.65.06, 9.0"
PACKAGES = {
    "pypi": ["torch-2.13.0", "nvidia_cu130-1", "small-1", "transformers-1"],
    "mirror": ["torch-2.13.0", "nvidia_cu130-1"],
    "rich-mirror": ["torch-2.13.0", "torch-2.13.0+cpu", "nvidia_cu130-1"],
    "whl/cpu": ["torch-2.13.0+cpu"],
    "whl/cu126": ["torch-2.13.0+cu126", "nvidia_cu126-1"],
    "whl/rocm7.2": ["torch-2.13.0+rocm7.2", "triton_rocm-1"],
}
NEEDS = {"torch-2.13.0": "nvidia_cu130", "torch-2.13.0+cu126": "nvidia_cu126"}
NEEDS |= {"torch-2.13.0+rocm7.2": "triton_rocm"}
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    shutil.copy("heldout-1-py3-none-any.whl", folder)
    return "heldout-1-py3-none-any.whl"
"""
PROGRAM = """
import os, sys, torch
def main():
    print(torch.version, os.getcwd(), *sys.argv[1:], sep="|")
"""
# Moves pip's default index to loopback without any setting, which would count as the user's own.
SITECUSTOMIZE = """
import os, platform, sys
if "pip" in sys.orig_argv:
    from pip._internal.models.index import PyPI
    PyPI.simple_url = os.environ["STAND_IN_FOR_PYPI"]
elif "STAND_IN_FOR_MACOS" in os.environ:
    platform.mac_ver = lambda: (os.environ["STAND_IN_FOR_MACOS"], "", "")
    platform.machine = lambda: "arm64"
"""


def wheel(package, needs=(), source=None):
    """Returns the bytes of a wheel with one module. `package` is NAME-VERSION."""
    name, version = package.split("-")
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += ["Provides-Extra: hf", *(f"Requires-Dist: {each}" for each in needs if each)]
    info = f"{package}.dist-info"
    files = {
        f"{name}.py": source or f"version = {version!r}",
        f"{info}/METADATA": "\n".join(metadata),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{info}/entry_points.txt": "[console_scripts]\nheldout = heldout:main" if source else "",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return content.getvalue()


class Index(BaseHTTPRequestHandler):
    """Serves PACKAGES, and never answers a request whose path contains `server.hangs_on`."""

    def do_GET(self):
        path = self.path.replace("%2B", "+")
        self.server.requests.append(path)
        if self.server.hangs_on and self.server.hangs_on in path:
            self.server.closing.wait()
            return
        index, _, name = path.strip("/").rpartition("/")
        if name.endswith(".whl"):
            package = name.removesuffix("-py3-none-any.whl")
            body = wheel(package, [NEEDS.get(package)])
        else:
            prefix = name.replace("-", "_") + "-"
            found = [each for each in PACKAGES.get(index, []) if each.startswith(prefix)]
            body = "".join(f'<a href="../{each}-py3-none-any.whl">.</a>' for each in found).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def script(name, body):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
    Path("bin", name).chmod(0o755)


class Machine:
    """A checkout whose `heldout` prints the version of torch, on a machine without a GPU."""

    def __init__(self, server):
        self.server, self.url = server, f"http://127.0.0.1:{server.server_port}"
        self.checkout = Path("a checkout").absolute()
        for name in ("scripts", "src/heldout/support"):
            shutil.copytree(ROOT / name, self.checkout / name)
        for name in ("run.sh", "src/heldout/__init__.py"):
            shutil.copy(ROOT / name, self.checkout / name)
        (self.checkout / "pyproject.toml").write_text(PYPROJECT)
        (self.checkout / "backend.py").write_text(BACKEND)
        self.depend_on()
        Path("link").symlink_to("a checkout/run.sh")
        script("nvidia-smi", "exit 9")
        script("sinfo", "exit 1")
        Path("bin/sitecustomize.py").write_text(SITECUSTOMIZE)
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("PIP_")} | {
            "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
            "PYTHON": str(Path(sys.executable).resolve()),  # outside the tests' own environment
            "PYTHONPATH": str(Path("bin").absolute()),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "STAND_IN_FOR_PYPI": f"{self.url}/pypi",
            "HELDOUT_TORCH_MIRROR": f"{self.url}/whl",
        }

    def depend_on(self, *names):
        needs = ["torch", "transformers; extra == 'hf'", *names]
        built = wheel("heldout-1", needs, PROGRAM)
        (self.checkout / "heldout-1-py3-none-any.whl").write_bytes(built)
        pins = ["torch==2.13.0", *(f"{name}==1" for name in names)]
        (self.checkout / "scripts/constraints.txt").write_text("\n".join(pins))

    def run(self, *arguments, code=0, **variables):
        """Runs run.sh, and notes the version of torch, the indexes asked and the wheels fetched."""
        self.server.requests.clear()
        result = subprocess.run(
            ["./link", *arguments],
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == code, result.stderr
        paths = [path.strip("/").rpartition("/") for path in self.server.requests]
        self.torch = result.stdout.partition("|")[0]
        self.indexes = {index for index, _, _ in paths}
        self.downloads = {name.partition("-")[0] for *_, name in paths if name.endswith(".whl")}
        return result

    def installed(self, pattern):
        return list(self.checkout.glob(f".venv/lib/*/site-packages/{pattern}"))


@pytest.fixture
def bare_machine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.requests, server.hangs_on, server.closing = [], None, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Machine(server)
        server.closing.set()
        server.shutdown()


@pytest.fixture(scope="session")
def empty_venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty") / "venv"
    finish([Path(sys.executable).resolve(), "-m", "venv", folder])
    return folder


@pytest.fixture
def machine(bare_machine, empty_venv):
    """A machine whose .venv exists and holds only pip, which saves each test a few seconds."""
    shutil.copytree(empty_venv, bare_machine.checkout / ".venv", symlinks=True)
    return bare_machine


@pytest.mark.parametrize(
    ("listing", "build"),
    [
        (H100, "cu130"),
        ("Tesla T4, 580.65.06, 7.5", "cu130"),
        ("RTX 5090, 590.44, 12.0", "cu130"),
        (A100_ON_AN_OLD_DRIVER, "cu126"),
        ("NVIDIA H100, 525.60.13, 9.0", "cu126"),
        ("Tesla V100, 580.65.06, 7.0", "cu126"),
        (f"{H100}\nGTX 1080, 580.65.06, 6.1", "cu126"),
        ("GRID A100, 535.54.03, [N/A]", "cu126"),
        ("RTX 5090, 570.86, 12.0", "cu129"),
        ("NVIDIA B200, 575.57.08, 10.0", "cu129"),
        ("NVIDIA H100, 570.86, 9.0", "cu129"),
        ("Tesla V100, 570.86, 7.0", "cu126"),
        ("RTX 5090, 565.57, 12.0", "cpu"),
        ("NVIDIA A100, 520.61.05, 8.0", "cpu"),
        ("Tesla K80, 580.65.06, 3.7", "cpu"),
        ("No devices were found", "cpu"),
    ],
)
def test_the_build_follows_the_driver_and_the_compute_capability(monkeypatch, listing, build):
    script("nvidia-smi", f"echo '{listing}'")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert best_build(list_gpus()) == build


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_each_gpu_gets_a_build_that_torch_lists_kernels_for(monkeypatch, processor):
    listed = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {})
    if not torch.__version__.startswith("2.13"):
        pytest.skip("the builds are those of the pinned torch")
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    for capability in (37, 52, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121):
        script("nvidia-smi", f"echo 'GPU, 580.65, {capability / 10}'")
        fitting = {
            f"cu{cuda.replace('.', '')}"
            for cuda, kernels in listed.items()
            if any(
                torch.cuda._code_compatible_with_device(capability, e) for e in kernels[processor]
            )
        }
        assert set(list_gpus()[0].builds) == fitting - {"cu132"}, capability


@pytest.mark.parametrize(
    ("rocminfo", "versions", "processor", "build"),
    [
        ("", [0, 90010], "x86_64", "rocm7.2"),  # a CPU and an MI250, without ROCm's programs
        ("", [110000], "x86_64", "rocm7.2"),
        ("  Name:  gfx942", [], "x86_64", "rocm7.2"),
        ("", [90012], "x86_64", "cpu"),  # the graphics of a Ryzen
        ("", [90402], "aarch64", "cpu"),
    ],
)
def test_amds_gpus_get_the_rocm_build(monkeypatch, rocminfo, versions, processor, build):
    script("rocminfo", f"echo '{rocminfo}'")
    for index, version in enumerate(versions):
        Path(f"nodes/{index}").mkdir(parents=True)
        Path(f"nodes/{index}/properties").write_text(
            f"simd_count 8\ngfx_target_version {version}\n"
        )
    monkeypatch.setattr("heldout.support.torch_builds._AMD_DRIVER", Path("nodes"))
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert best_build(list_gpus()) == build


def test_a_driver_that_cannot_tell_the_compute_capability_still_lists_its_gpu(monkeypatch):
    script("nvidia-smi", "case $* in *compute_cap*) exit 2 ;; esac; echo 'Tesla T4, 470.82.01'")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert [(gpu.name, gpu.driver) for gpu in list_gpus()] == [("Tesla T4", 470)]


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has only one build")
@pytest.mark.parametrize(
    ("program", "output", "build", "named"),
    [
        ("nvidia-smi", A100_ON_AN_OLD_DRIVER, "cu126", "NVIDIA A100"),
        ("nvidia-smi", "RTX 5090, 565.57, 12.0", "cpu", "570"),  # the driver that it needs
        ("sinfo", "(null) amd\ngpu:a100:4 (null)", "cu129", "SLURM"),
        ("sinfo", "gpu:4 amd,ib", "cu129", "SLURM"),
        ("sinfo", "gpu:a100:4 (null)\ngpu:4 skylake,V100", "cu126", "SLURM"),
        ("sinfo", "gpu:tesla_v100s:4 (null)\ngpu:nvidia_b200:8 (null)", "cu129", "SLURM"),
        ("sinfo", "gpu:mi250:8(S:0-1) (null)", "rocm7.2", "SLURM"),
        ("sinfo", "gpu:mi250:8 (null)\ngpu:a100:4 (null)", "cu129", "SLURM"),
        ("sinfo", "(null) (null)", "cpu", "cpu"),
    ],
)
def test_the_set_up_says_why_it_chooses_a_build(monkeypatch, capsys, program, output, build, named):
    script(program, f"echo '{output}'")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    monkeypatch.setattr(sys, "path", sys.path.copy())  # the script adds to it
    assert runpy.run_path(str(ROOT / "scripts/set_up_venv.py"))["choose_build"]() == build
    assert named in capsys.readouterr().out


@pytest.mark.slow
def test_without_a_gpu_the_cpu_build_is_installed_once_and_then_updated_in_place(bare_machine):
    machine = bare_machine
    assert "Ready, with the cpu build of torch 2.13.0" in machine.run("demo").stderr
    assert (machine.torch, machine.downloads) == ("2.13.0+cpu", {"torch"})
    again = machine.run("eval", "a b")
    assert (again.stdout, again.stderr) == (f"2.13.0+cpu|{Path.cwd()}|eval|a b\n", "")

    script("nvidia-smi", f"echo '{H100}'")
    machine.depend_on("small")
    machine.run("demo", PYTHON=str(machine.checkout / ".venv/bin/python"))
    assert (machine.torch, machine.downloads) == ("2.13.0+cpu", {"small"})

    machine.checkout.rename("moved")
    Path("link").unlink()
    Path("link").symlink_to("moved/run.sh")
    machine.run("demo")
    assert (machine.torch, machine.downloads) == ("2.13.0+cpu", set())
    assert "a checkout" not in Path("moved/.venv/bin/activate").read_text()
    assert "/moved/" in finish(["moved/.venv/bin/pip", "--version"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "listing", "version"),
    [("nvidia-smi", H100, "2.13.0"), ("rocminfo", "Name: gfx90a", "2.13.0+rocm7.2")],
    ids=["from PyPI", "from torch's index"],
)
def test_the_build_that_fits_is_installed_with_its_libraries(machine, program, listing, version):
    script(program, f"echo '{listing}'")
    messages = machine.run("demo").stderr
    assert machine.torch == version
    assert machine.downloads == {"torch", NEEDS[f"torch-{version}"]}
    assert "HELDOUT_TORCH_INDEX" not in messages


@pytest.mark.slow
def test_macos_takes_pypis_build_unless_it_is_too_old_for_it(bare_machine, empty_venv):
    machine = bare_machine
    assert "macOS 13.6 (it needs 14)" in machine.run(code=2, STAND_IN_FOR_MACOS="13.6").stderr
    shutil.copytree(empty_venv, machine.checkout / ".venv", symlinks=True)
    messages = machine.run("demo", STAND_IN_FOR_MACOS="15.1").stderr
    assert (machine.torch, machine.indexes) == ("2.13.0", {"pypi"})
    assert "Ready, with the macOS build" in messages
    assert "HELDOUT_TORCH_INDEX" not in messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "file"),
    [
        ({}, "[install]\nindex-url = {url}/mirror"),
        (
            {"PIP_FIND_LINKS": "{url}/mirror/torch/ {url}/mirror/nvidia-cu130/"},
            "[global]\nno-index = yes",
        ),
    ],
    ids=["index-url", "no-index"],
)
def test_an_index_of_the_users_own_is_the_only_one_until_they_name_another(
    machine, variables, file
):
    script("nvidia-smi", f"echo '{A100_ON_AN_OLD_DRIVER}'")
    machine.environment |= {k: v.format(url=machine.url) for k, v in variables.items()}
    Path("pip.conf").write_text(file.format(url=machine.url))
    machine.environment["PIP_CONFIG_FILE"] = str(Path("pip.conf").absolute())
    messages = machine.run("demo").stderr
    assert (machine.torch, machine.indexes) == ("2.13.0", {"mirror"})
    [command] = re.findall(r"HELDOUT_TORCH_INDEX=.*", messages)
    assert "2.13.0+cu126|" in finish(["sh", "-c", command], env=machine.environment)
    assert [file.name for file in machine.installed("nvidia*.py")] == ["nvidia_cu126.py"]


@pytest.mark.slow
def test_an_extra_index_that_has_several_builds_gives_the_one_that_fits(machine):
    script("nvidia-smi", f"echo '{H100}'")
    messages = machine.run("demo", PIP_EXTRA_INDEX_URL=f"{machine.url}/rich-mirror").stderr
    # Had the extra index been overlooked, pip would have been asked for PyPI's build at once.
    assert "no other is contacted" in messages
    assert (machine.torch, machine.indexes) == ("2.13.0", {"rich-mirror", "pypi"})
    assert "HELDOUT_TORCH_INDEX" not in messages


@pytest.mark.slow
def test_pypi_serves_when_torchs_index_never_answers(machine):
    machine.server.hangs_on = "/whl/"
    messages = machine.run("demo", PIP_DEFAULT_TIMEOUT="1000", PIP_NO_INDEX="false").stderr
    assert machine.torch == "2.13.0"
    assert sum("/whl/" in path for path in machine.server.requests) == 2  # one retry
    assert "Ready, with the cu130 build" in messages
    assert f"HELDOUT_TORCH_INDEX={machine.url}/whl/cpu ./link" in messages


@pytest.mark.slow
def test_heldout_torch_index_wins_and_a_wrong_one_costs_nothing(machine):
    script("nvidia-smi", f"echo '{H100}'")
    chosen = {"HELDOUT_TORCH_INDEX": f"{machine.url}/mirror"}
    machine.run("demo", PIP_EXTRA_INDEX_URL=f"{machine.url}/whl/cpu", **chosen)
    assert machine.torch == "2.13.0"
    assert machine.run("demo", **chosen).stderr == machine.run("demo").stderr == ""
    wrong = machine.run("demo", code=2, HELDOUT_TORCH_INDEX=f"{machine.url}/typo")
    assert "torch could not be installed from" in wrong.stderr
    assert machine.run("demo").stderr == machine.run("demo", **chosen).stderr == ""
    machine.depend_on("small")
    machine.run("demo", **chosen)
    assert machine.downloads == {"small"}


@pytest.mark.slow
def test_an_interrupted_install_is_repaired_and_keeps_torch(machine):
    machine.depend_on("small", "nvidia_cu130")
    machine.run("demo")
    offline = {"STAND_IN_FOR_PYPI": f"{machine.url}/nothing"}
    assert "The hf extra could not" in machine.run("eval", "hf:gpt2", code=2, **offline).stderr
    assert machine.run("demo").stderr == ""

    machine.server.hangs_on = "transformers-1"
    with started(["./link", "eval", "hf:gpt2"], env=machine.environment) as process:
        wait_for(lambda: any("transformers-1" in path for path in machine.server.requests))
        os.killpg(process.pid, signal.SIGKILL)
    machine.server.hangs_on = None
    # These are the two states in which a killed pip can leave a package.
    for file in [*machine.installed("small.py"), *machine.installed("nvidia*/INSTALLER")]:
        file.unlink()
    machine.run("eval", "hf:gpt2")
    assert machine.downloads == {"small", "nvidia_cu130", "transformers"}
    assert machine.run("eval", "hf:gpt2").stderr == ""


@pytest.mark.parametrize("python", [sys.executable, "gone"])
def test_an_environment_of_the_users_own_is_left_as_it_is(bare_machine, python):
    venv = bare_machine.checkout / ".venv"
    for name in ("bin", "lib/python3.12/site-packages/mine-1.dist-info"):
        (venv / name).mkdir(parents=True)
    (venv / "bin/python").symlink_to(python)
    before = set(venv.rglob("*"))
    assert "HELDOUT_PYTHON=" in bare_machine.run("demo", code=2).stderr
    assert set(venv.rglob("*")) == before


@pytest.mark.slow
def test_neither_a_lack_of_pip_nor_its_broken_settings_nor_a_lost_python_cost_a_file(bare_machine):
    machine, venv = bare_machine, bare_machine.checkout / ".venv"
    finish([Path(sys.executable).resolve(), "-m", "venv", "--without-pip", venv])  # as uv does
    (venv / "notes.txt").write_text("mine")
    Path("pip.conf").write_text("[global\n")
    broken = machine.run("demo", code=2, PIP_CONFIG_FILE=str(Path("pip.conf").absolute()))
    assert "pip.conf" in broken.stderr
    machine.run("demo")
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to("gone")
    machine.run("demo")
    assert (machine.torch, machine.downloads) == ("2.13.0+cpu", set())
    assert (venv / "notes.txt").read_text() == "mine"


def test_heldout_python_is_used_as_it_is():
    for name in ("src/heldout", "scripts"):
        Path(name).mkdir(parents=True)
    for name in ("run.sh", "pyproject.toml", "scripts/constraints.txt"):
        shutil.copy(ROOT / name, name)
    Path("src/heldout/__init__.py").touch()
    Path("src/heldout/__main__.py").write_text("print('from the checkout')")
    environment = os.environ | {"HELDOUT_PYTHON": sys.executable}
    assert finish(["./run.sh", "eval", "hf:gpt2"], env=environment) == "from the checkout\n"
    assert not Path(".venv").exists()


@pytest.mark.parametrize(
    "name", ["gpu_check.py", *sorted(path.name for path in ROOT.glob("scripts/benchmark*.py"))]
)
def test_a_script_finds_what_it_imports(name, monkeypatch):
    """The benchmarks take too long to run here, and would otherwise break unnoticed."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
    assert stop.value.code == 0
