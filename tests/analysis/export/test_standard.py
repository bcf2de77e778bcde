"""Llama and GPT-2 as plain transformers folders, and exports from Python."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import prose, shaken, tokenizer_for

import heldout
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.models.neural import NeuralModel
from heldout.scoring.scorer import score_text

SIZES = {"layers": 2, "width": 16, "heads": 4, "context": 64}
TEXT = "the old cat , naïve ÿ <|start|>\n\n a fox <|endoftext|>\n"


def random_model(net, tokenizer, **switches):
    network = shaken(heldout.Network(net, tokenizer.size, **SIZES | switches))
    return NeuralModel(network.eval(), tokenizer)


@pytest.mark.slow  # importing transformers' classes takes seconds
@pytest.mark.parametrize("kind", ["char", "bpe", "word", "pretrained"])
@pytest.mark.parametrize(
    ("net", "switches"),
    [
        (heldout.Llama, {"kv_heads": 2, "rope_base": 50}),
        (heldout.Llama, {"head": {"tied": True}}),
        (heldout.GPT2, {"mlp_ratio": 3}),
        (heldout.GPT2, {"bias": False}),
    ],
)
def test_transformers_own_class_gives_heldouts_log_probs(net, switches, kind, gpt2_folder):
    transformers = pytest.importorskip("transformers")
    is_learned = kind != "pretrained"
    own = tokenizer_for(prose(20) + "ÿ", kind) if is_learned else load_tokenizer(str(gpt2_folder))
    model = random_model(net, own, **switches)
    folder = heldout.Model(model).export("transformers", "out")
    assert not list(folder.glob("*.py"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert type(theirs).__name__.startswith(net.__name__)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(TEXT).input_ids]])
    assert ids[0, 1:].tolist() == own.encode(TEXT).tolist()
    log_probs = theirs(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).detach()
    expected = score_text(model, TEXT).log_probs
    if (penalties := own.unknown_penalties(TEXT, own.encode(TEXT))) is not None:
        expected = expected - penalties
    np.testing.assert_allclose(log_probs[:, 0], expected, atol=1e-5)
    if kind != "word":
        assert tokenizer.decode(ids[0], skip_special_tokens=True) == TEXT


def test_a_switch_outside_the_standard_class_is_named(caplog):
    model = random_model(heldout.Llama, tokenizer_for(TEXT), post_norm=True)
    folder = heldout.Model(model).export("transformers", "out")
    assert "model.post_norm" in caplog.text
    assert json.loads((folder / "config.json").read_text())["model_type"] == "heldout"


def test_python_exports_a_run_as_the_command_does(cli, trained):
    model = heldout.load(trained["ngram"])
    assert cli("export", trained["ngram"], "--format", "arpa", "--out", "a.arpa").code == 0
    assert model.export("arpa", "b.arpa").read_bytes() == Path("a.arpa").read_bytes()
    assert model.tokenizer.decode(model.tokenizer.encode(TEXT)) == TEXT
    with pytest.raises(heldout.HeldoutError, match="--format arpa"):
        model.export("gguf", "c.gguf")


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_a_checkpoint_loads_as_its_module_does(trained, kind):
    path = trained[kind] / "checkpoints/last.ckpt"
    module = heldout.LanguageModule.load_from_checkpoint(path)
    assert heldout.load(path).score(TEXT) == heldout.Model(module.model).score(TEXT)
    with pytest.raises(heldout.HeldoutError, match="Without a run"):
        heldout.load(path).export("heldout", "out")


class MakesAFile:
    def __reduce__(self):
        return Path("made").touch, ()


def test_a_checkpoint_runs_no_code_without_trust(trained):
    saved = torch.load(trained["lstm"] / "checkpoints/last.ckpt")
    torch.save(saved | {"extra": MakesAFile()}, "pickled.ckpt")
    Path("own_net.py").write_text("import heldout\nopen('made', 'w')\nNet = heldout.LSTM\n")
    saved["hyper_parameters"]["network"]["class"] = "own_net.Net"
    torch.save(saved, "named.ckpt")
    Path("damaged.ckpt").write_text("PK")
    for name in "pickled.ckpt", "named.ckpt", "damaged.ckpt":
        with pytest.raises(heldout.HeldoutError, match="trust_code"):
            heldout.load(name)
    assert not Path("made").exists()
    assert heldout.load("pickled.ckpt", trust_code=True).score("a")
