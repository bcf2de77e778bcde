import gc
import json
import os
import signal
import socket
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import REHEARSAL, TINY, prose

from heldout import LanguageModule
from heldout.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CORPORA = os.environ.get("HELDOUT_DATA")
# The user's own, before the tests get an empty one.
HUB_CACHE = (
    os.environ.get("HF_HUB_CACHE")
    or Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "hub").expanduser()
)


def pytest_collection_modifyitems(items):
    missing = {
        "corpora": not CORPORA and "HELDOUT_DATA is not set",
        "gpu": not (torch.cuda.is_available() or REHEARSAL) and "no CUDA GPU",
        "slurm": not os.environ.get("HELDOUT_TEST_SLURM") and "HELDOUT_TEST_SLURM is not set",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
    gc.freeze()  # collections between tests would otherwise scan all of torch


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No network, no scheduler, and none of the user's own cache or corpora."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            patch.setenv(name, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        patch.setenv("HELDOUT_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in list(os.environ):
            if name.startswith(
                ("SLURM_", "HELDOUT_DATA", "HELDOUT_COMMAND", "HELDOUT_PYTHON", "HELDOUT_TORCH")
            ):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def work_in_a_temporary_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("corpora"):
        monkeypatch.setenv("HELDOUT_DATA", CORPORA)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def downloaded(request):
    """The folder of the model that the `pretrained` mark names. Tests download nothing."""
    [name] = request.node.get_closest_marker("pretrained").args
    found = Path(HUB_CACHE).glob(f"models--{name.replace('/', '--')}/snapshots/*/model.safetensors")
    if (weights := next(found, None)) is None:
        pytest.skip(f"{name} is not in the Hub's cache; `./run.sh next hf:{name}` fetches it")
    return weights.parent


@pytest.fixture
def undrawn(monkeypatch):
    """Leaves a report's charts blank, since drawing takes most of its time."""
    drawing = "heldout.analysis.report.drawing"
    monkeypatch.setattr(f"{drawing}._drawn", lambda *_: nullcontext())
    monkeypatch.setattr(f"{drawing}._saved", lambda *_: b"<svg></svg>")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def refused(self, *phrases):
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert "Error executing job" not in self.err
        for phrase in phrases:
            assert phrase in self.err
        return True


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main.run([str(each) for each in arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(2500))
    return path


@pytest.fixture
def train(cli, text_file):
    """Trains a tiny model on generated prose."""

    def run(*overrides, model="transformer", ok=True):
        result = cli("train", "data=custom", f"data.path={text_file}", *TINY[model], *overrides)
        assert result.code == 0 or not ok, result.err
        return result

    return run


@pytest.fixture
def signal_at(monkeypatch):
    """Sends a signal once that many steps are done, or with None crashes there."""

    @contextmanager
    def sending(steps_done, number=signal.SIGTERM):
        original = LanguageModule.training_step

        def interrupted(self, batch):
            if self.steps_done == steps_done:
                signal.raise_signal(number or 1 / 0)
            return original(self, batch)

        with monkeypatch.context() as patch:
            patch.setattr(LanguageModule, "training_step", interrupted)
            yield

    return sending


@pytest.fixture(scope="session")
def trained(tmp_path_factory, text_file, isolated_environment):
    """A finished run of each kind, with a test split. Tests must not change them.

    The LSTM's has the counts for context mixing.
    """
    folder = tmp_path_factory.mktemp("trained")
    for kind, overrides in TINY.items():
        data = ["data=custom", f"data.path={text_file}", "data.split=[0.8,0.1,0.1]"]
        steps = ["trainer.max_steps=120", "trainer.val_check_interval=60"]
        steps += ["context_mixing=true"] if kind == "lstm" else []
        assert main.run(["train", *data, *overrides, *steps, f"out={folder / kind}"]) == 0
    return {kind: Path(folder, kind) for kind in TINY}


@pytest.fixture(scope="session")
def mixed(tmp_path_factory, trained):
    """The mixture of those runs. Tests must not change it."""
    folder = tmp_path_factory.mktemp("mixed") / "run"
    assert main.run(["mix", *map(str, trained.values()), "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory, text_file, isolated_environment):
    """A tiny random GPT-2 with its own byte-level tokenizer."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train([str(text_file)], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    folder = tmp_path_factory.mktemp("gpt2")
    backend.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        bos_token="<|endoftext|>",
        eos_token="<|endoftext|>",
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=300, n_positions=32, n_embd=16, n_layer=2, n_head=2, initializer_range=0.3
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder
