"""Text, tiny models and process handling that the tests share."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import lightning
import numpy as np
import torch
from safetensors.numpy import load_file

import heldout
from heldout.data.settings import TokenizerSettings
from heldout.data.tokenizers.learned import learn
from heldout.data.tokenizers.loading import tokenizer_from_json

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"
HELDOUT = [sys.executable, "-m", "heldout"]
# scripts/gpu_check.sh --rehearse runs the GPU tests on the CPU, to find their own mistakes.
REHEARSAL = bool(os.environ.get("HELDOUT_TEST_REHEARSAL"))

_NET = ["trainer.accelerator=cpu", "batch_size=6", "budget.steps=12", "sample_tokens=5"]
_NET += ["model.width=16", "model.context=16", "model.layers=1", "model.ngram_rows=64"]
_NET += ["model.dropout=0", "model.embedding_dropout=0"]
TINY = {
    "transformer": ["model=transformer", "model.heads=2", "model.word_rows=32", *_NET],
    "lstm": ["model=lstm", "model.hidden=24", *_NET],
    "ngram": ["model=ngram", "model.order=4", "sample_tokens=5"],
}
TINY_MIXTURE = ["model=mixture", "trainer.accelerator=cpu", "batch_size=6", "sample_tokens=5"]
TINY_MIXTURE += ["+model.net={width:12,hidden:16,context:16,layers:1,ngram_rows:64,word_rows:32}"]


def prose(sentences, seed=0):
    """Lines from a small grammar, with a blank line after every fifth."""
    pick = random.Random(seed).choice
    nouns = ["cat", "dog", "king", "queen", "river", "miller", "sparrow", "child", "baker", "fox"]
    verbs = ["sees", "follows", "fears", "greets", "paints", "finds"]
    adjectives = ["old", "small", "quiet", "red", "clever", "tired", "proud"]
    return "".join(
        f"the {pick(adjectives)} {pick(nouns)} {pick(verbs)} a {pick(adjectives)} {pick(nouns)} .\n"
        + "\n" * (index % 5 == 4)
        for index in range(sentences)
    )


def tokenizer_for(text, kind="char", **settings):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        path.write_bytes(text.encode())
        return tokenizer_from_json(learn(path, TokenizerSettings(kind=kind, **settings)).to_str())


def chunked(text, cuts):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    return [text[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


def shaken(network, scale=0.2):
    """Random weights throughout: those that start at zero would make any test pass."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=scale)
    return network


def skip_the_sample_of_mix(monkeypatch):
    """Sampling from a mixture takes longer than the rest of a tiny `heldout mix`."""
    monkeypatch.setattr("heldout.runs.writing.SAMPLE_TOKENS", 0)


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(row["step"], row["train_loss"], row["val_loss"]) for row in metrics(folder)]


def weight_gap(first, second):
    a, b = (load_file(Path(folder, "model.safetensors")) for folder in (first, second))
    assert a.keys() == b.keys()
    return max(float(np.abs(a[name].astype(float) - b[name]).max()) for name in a)


def snapshot(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("[!.]*") if p.is_file()}


@contextmanager
def started(command, **options):
    """A process in a group of its own, all of which is gone afterwards."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def finish(command, code=0, **options):
    with started(command, **options) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == code, output
    return output


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def parts(net=None, batch_size=6, seed=0, dropout=0.2, **options):
    """A tiny module and its data, from short.txt."""
    net = net or heldout.Transformer
    data = heldout.TextDataModule(
        {"path": "short.txt", "split": [0.8, 0.1, 0.1]}, "char", batch_size, seed
    )
    torch.manual_seed(seed)
    sizes = {"width": 12, "layers": 1, "context": 16, "ngram_rows": 16, "dropout": dropout}
    network = heldout.Network(net, data.tokenizer.size, **sizes)
    return heldout.LanguageModule(network, data.tokenizer, seed=seed, **options), data


def own_trainer(*callbacks, **options):
    saves = any(isinstance(each, lightning.pytorch.callbacks.Checkpoint) for each in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet | options
    )


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


class Hooks(lightning.Callback):
    """Notes what it sees. `Hooks.last` is the newest, for one that a configuration builds."""

    def __init__(self):
        self.calls, self.learning_rates, self.batches = [], [], []
        Hooks.last = self

    def state_dict(self):
        return {"calls": list(self.calls)}

    def on_train_epoch_start(self, trainer, module):
        self.calls.append(("start", trainer.current_epoch))

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch.tokens)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.calls.append(("validated", trainer.global_step))

    def on_train_epoch_end(self, trainer, module):
        self.calls.append(("end", trainer.global_step))
