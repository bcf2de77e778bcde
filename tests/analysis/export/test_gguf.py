"""GGUF files in the real llama.cpp, whose programs must be on the PATH for most of these."""

import json
import re
import shutil
import socket
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from support import finish, prose, shaken, started, tokenizer_for, wait_for

import heldout
from heldout.models.neural import NeuralModel

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

SCRIPTS = [
    "It's 20241 o'clock,  isn't it?\n\n\n  Indented\tand   spaced.\r\n",
    "naïve café ÿ Ġ Ċ ▁ \\n \\x41 ' \" <0x0A> <|start|>",
    "Привет, мир! Ελληνικά مرحبا بالعالم नमस्ते दुनिया",
    "孫悟空道：「師父。」こんにちは 한국어 🙂👍🏽",
]
TEXT = prose(100) + "\n".join(SCRIPTS) * 3
UNSEEN = "Жук 龘 ß€ 🦙 " + "antidisestablishmentarianism" * 2 + " " * 30 + "x\u00a0\u2003y"
SIZES = {"layers": 2, "width": 32, "heads": 4, "context": 64}


def random_model(net, kind="char", tokenizer=None, **switches):
    settings = {"pattern": "gpt2", "vocab_size": 500} if kind == "bpe" else {}
    tokenizer = tokenizer or tokenizer_for(TEXT, kind, **settings)
    torch.manual_seed(0)
    network = shaken(heldout.Network(net, tokenizer.size, **SIZES | switches)).eval()
    return heldout.Model(NeuralModel(network, tokenizer))


@contextmanager
def llama_server(file):
    """Yield a function that posts to a llama-server of this file, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **content):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(content).encode()) as reply:
            return json.load(reply)

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return post("tokenize", content="a")

    options = f"--host 127.0.0.1 --port {port} -t 1 -c 256 -np 1 -ctk f32 -ctv f32 -fa off"
    command = ["llama-server", "-m", file, "--log-disable", *options.split()]
    with started(command) as server:
        wait_for(is_ready)
        yield post


def log_probs(model, ids):
    with torch.no_grad():
        return model._model.network(torch.tensor(ids))


def perplexities(model, file, text, window=64):
    """Return llama-perplexity's result, and heldout's on the second half of the same windows."""
    Path("text.txt").write_text(text, "utf-8")
    options = f"-f text.txt --no-escape -t 1 -c {window} -b {window} --chunks 4".split()
    output = finish(["llama-perplexity", "-m", file, *options])
    # The program may exit before its log is written out, so its last running mean is used.
    count, theirs = re.findall(r"\[(\d)\]([\d.]+),", output)[-1]
    ids = [model.tokenizer.start_id, *model.tokenizer.encode(text).tolist()]
    windows = np.reshape(ids[: int(count) * window], (-1, window))
    windows[:, 0] = model.tokenizer.start_id
    scores = log_probs(model, windows)[:, :-1].gather(2, torch.tensor(windows[:, 1:, None]))
    return float(theirs), (-scores[:, window // 2 :].mean()).exp().item()


def assert_llama_cpp_agrees(model, file, text=TEXT):
    tokenizer = model.tokenizer
    with llama_server(file) as post:
        for each in [*SCRIPTS, UNSEEN, text]:
            assert post("tokenize", content=each)["tokens"] == tokenizer.encode(each).tolist()
            assert post("detokenize", tokens=tokenizer.encode(each).tolist())["content"] == each
        ids = [tokenizer.start_id, *tokenizer.encode("the old").tolist()]
        # The server refuses a continuation that is not UTF-8, which random weights would give.
        banned = [i for i in range(tokenizer.size) if "\ufffd" in tokenizer.decode([i])]
        banned += tokenizer.special_ids
        options = {"n_predict": 16, "temperature": 0, "logit_bias": [[i, False] for i in banned]}
        reply = post("completion", prompt="the old", return_tokens=True, **options)
    for _ in range(16):
        scores = log_probs(model, [ids])[0, -1, : tokenizer.size]
        ids.append(scores.index_fill(0, torch.tensor(banned), -torch.inf).argmax().item())
    assert (reply["tokens"], reply["content"]) == (ids[-16:], tokenizer.decode(ids[-16:]))
    theirs, ours = perplexities(model, file, text)
    assert theirs == pytest.approx(ours, rel=1e-3)
    finish(["llama-quantize", file, "small.gguf", "Q8_0", "1"])
    quantized, ours = perplexities(model, "small.gguf", text)
    assert quantized == pytest.approx(ours, rel=0.1)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "kind", "switches"),
    [
        (heldout.Llama, "bpe", {"kv_heads": 2, "rope_base": 50}),
        (heldout.Llama, "char", {"head": {"tied": True}}),
        (heldout.GPT2, "bpe", {}),
        (heldout.GPT2, "char", {"bias": False, "head": {"tied": False}}),
    ],
)
def test_llama_cpp_gives_a_nets_tokens_continuation_and_perplexity(net, kind, switches):
    model = random_model(net, kind, **switches)
    assert_llama_cpp_agrees(model, model.export("gguf", "net.gguf"))
