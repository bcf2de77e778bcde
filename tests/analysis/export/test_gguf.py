"""GGUF files in the real llama.cpp, whose programs must be on the PATH for most of these."""

import json
import re
import shutil
import socket
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from support import finish, own_trainer, prose, shaken, started, tokenizer_for, wait_for
from tokenizers import pre_tokenizers

import heldout
from heldout.analysis.export import gguf_file
from heldout.models.neural import NeuralModel

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

SCRIPTS = [
    "It's 20241 o'clock,  isn't it?\n\n\n  Indented\tand   spaced.\r\n(a)!\n \nWE'LL",
    "naïve café ÿ Ġ Ċ ▁ \0 \\n \\x41 ' \" <0x0A> <|start|>",
    "Привет, мир! Ελληνικά مرحبا بالعالم नमस्ते दुनिया। สวัสดีครับ",
    "孫悟空道：「師父。」こんにちは 한국어 🙂👍🏽",
]
TEXT = prose(100) + "\n".join(SCRIPTS) * 3
UNSEEN = "Жук 龘 ß€ 🦙 " + "antidisestablishmentarianism" * 2 + " " * 30 + "x\u00a0\u2003y"
SIZES = {"layers": 2, "width": 32, "heads": 4, "context": 64}


def random_model(net, kind="char", pattern="qwen35", **switches):
    settings = {"pattern": pattern, "vocab_size": 500} if kind == "bpe" else {}
    tokenizer = tokenizer_for(TEXT, kind, **settings)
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


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", ["GPT2", "SmolLM", "Llama 3"])
def test_llama_cpp_agrees_with_a_fine_tuned_model(family):
    transformers = pytest.importorskip("transformers")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=family == "Llama 3"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family != "Llama 3")
    first = {
        "GPT2": [],
        "SmolLM": [pre_tokenizers.Digits(individual_digits=True)],
        "Llama 3": [pre_tokenizers.Split(tokenizers.Regex(gguf_file._LLAMA_3), "isolated")],
    }[family]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, as_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": as_bytes.alphabet(), "special_tokens": ["<end>"]}
    backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=500, **options))
    special = {"bos_token": "<end>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained("hf")
    sizes = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 64}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if family == "Llama 3":
        rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
        sizes |= {"rope_parameters": rope, "head_dim": 16, "attention_bias": True, "mlp_bias": True}
    if family != "GPT2":
        sizes |= {"intermediate_size": 40, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("gpt2" if family == "GPT2" else "llama", **sizes)
    shaken(transformers.AutoModelForCausalLM.from_config(config), 0.05).save_pretrained("hf")
    Path("a.txt").write_text(prose(60))
    job = ["data=custom", "data.path=a.txt", "trainer.max_steps=1", "sample_tokens=0"]
    model = heldout.load(heldout.train(*job, "init_from=hf:hf"))
    assert_llama_cpp_agrees(model, model.export("gguf", "net.gguf"))


def test_half_precision_weights_are_written_in_float32():
    model = random_model(heldout.GPT2)
    model._model.network.bfloat16()
    file = gguf.GGUFReader(model.export("gguf", "net.gguf"))
    assert {each.data.dtype.name for each in file.tensors} == {"float32"}
    end_id = file.get_field("tokenizer.ggml.eos_token_id").contents()
    assert end_id == model.tokenizer.vocabulary["<0xFF>"]


def test_the_file_holds_the_weights_in_the_order_that_heldout_has_them():
    model = random_model(heldout.Llama, kv_heads=2)
    file = gguf.GGUFReader(model.export("gguf", "net.gguf"))
    tensors, block = {e.name: e.data for e in file.tensors}, model._model.network.net.blocks[1]
    both = np.concatenate([tensors["blk.1.attn_q.weight"], tensors["blk.1.attn_k.weight"]])
    np.testing.assert_array_equal(both, block.attention.query_key.weight.detach())
    down = np.pad(block.mlp.down.weight.detach(), [(0, 0), (0, 8)])  # 88 units become 96
    np.testing.assert_array_equal(tensors["blk.1.ffn_down.weight"], down)
    assert file.get_field("tokenizer.ggml.bos_token_id").contents() == model.tokenizer.start_id


@pytest.mark.parametrize(
    ("net", "settings", "named"),
    [
        (heldout.Transformer, {}, "model=llama"),
        (heldout.Llama, {"qk_norm": True, "positions": "none"}, "model.qk_norm, model.positions"),
        (heldout.GPT2, {"kv_heads": 2}, "model.kv_heads"),
        (heldout.Llama, {"head": {"cutoffs": [9], "bias": True}}, "cutoffs, model.head.bias"),
        (heldout.Llama, {"kind": "word"}, "tokenizer=bpe"),
        (heldout.Llama, {"kind": "bpe", "pattern": None}, "tokenizer.pattern=qwen35"),
    ],
)
def test_what_llama_cpp_cannot_express_is_named(net, settings, named):
    with pytest.raises(heldout.HeldoutError, match=named):
        random_model(net, **settings).export("gguf", "net.gguf")
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "text", [UNSEEN.join(SCRIPTS) * 40, "山\n\n水'll。" * 2000, "\t\t\tab" * 2000], ids=range(3)
)
def test_a_long_text_is_cut_only_where_the_pattern_allows(text):
    tokenizer = tokenizer_for(text, "bpe", pattern="qwen35")
    assert tokenizer.encode(text).tolist() == tokenizer.backend.encode(text).ids
    assert tokenizer.decode(tokenizer.encode("acgt" * 2000)) == "acgt" * 2000


@pytest.mark.slow
def test_a_resumed_fit_keeps_the_pattern_of_its_checkpoint():
    Path("a.txt").write_text("".join(f"{line} 1984\n" for line in prose(200).splitlines()))

    def fit(steps, checkpoint=None, **keys):
        data = heldout.TextDataModule(Path("a.txt"), {"kind": "bpe", "vocab_size": 300} | keys, 4)
        module = heldout.LanguageModule(partial(heldout.Llama, **SIZES), data.tokenizer)
        trainer = own_trainer(max_steps=steps)
        trainer.fit(module, data, ckpt_path=checkpoint)
        trainer.save_checkpoint("a.ckpt")
        return len(module.tokenizer.encode("198"))

    assert (fit(1), fit(1, pattern=None), fit(2, "a.ckpt")) == (3, 1, 1)
