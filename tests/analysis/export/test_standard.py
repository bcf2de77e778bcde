"""Llama and GPT-2 as plain transformers folders, and exports from Python."""

import json
import shutil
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
    # transformers 4 has another default.
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    assert stored["model_input_names"] == ["input_ids", "attention_mask"]
    assert len(tokenizer(TEXT * 20, truncation=True).input_ids) == SIZES["context"]
    if net is heldout.GPT2 and kind == "bpe":  # its positions end with its context
        pipeline = transformers.pipeline("text-generation", theirs, tokenizer=tokenizer)
        [row] = pipeline("the", return_tensors=True, suppress_tokens=[tokenizer.eos_token_id])
        assert len(row["generated_token_ids"]) == SIZES["context"]


def test_a_run_that_reads_markers_keeps_its_line_ends(gpt2_folder):
    transformers = pytest.importorskip("transformers")
    own = load_tokenizer(str(gpt2_folder)).with_conventions(special_tokens=True)
    folder = heldout.Model(random_model(heldout.Llama, own)).export("transformers", "out")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer("a\nĊ<|endoftext|>").input_ids
    assert ids == own.encode("a\nĊ<|endoftext|>").tolist()
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a\nĊ"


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
    with pytest.raises(heldout.HeldoutError, match="below a file"):
        model.export("arpa", "a.arpa/b/c.arpa")


def test_python_exports_the_loaded_model_or_nothing(trained, mixed):
    model = heldout.load(shutil.copytree(trained["ngram"], "run"))
    expected = model.export("arpa", "a.arpa").read_bytes()
    with pytest.raises(heldout.HeldoutError, match="adapts"):
        heldout.load(trained["lstm"]).adapting().export("transformers", "out")
    for replacement in None, trained["lstm"]:
        shutil.rmtree("run", ignore_errors=True)
        if replacement:
            shutil.copytree(replacement, "run")
        assert model.export("arpa", f"{bool(replacement)}.arpa").read_bytes() == expected
        with pytest.raises(heldout.HeldoutError, match="changed"):
            model.export("heldout", "out")
    assert heldout.load(heldout.load(mixed).export("heldout", "out")).score(TEXT)


def test_a_net_without_a_run_says_what_it_shows_and_what_it_lacks(caplog):
    model = random_model(heldout.Llama, tokenizer_for(TEXT, "word"))
    heldout.Model(model).export("transformers", "out")
    assert "words of the training text" in caplog.text
    with pytest.raises(heldout.HeldoutError, match="RunWriter"):
        heldout.Model(random_model(OwnNet, model.tokenizer)).export("gguf", "own.gguf")


class OwnNet(heldout.Llama):
    pass


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_a_checkpoint_loads_as_its_module_does(trained, kind):
    path = trained[kind] / "checkpoints/last.ckpt"
    module = heldout.LanguageModule.load_from_checkpoint(path)
    assert heldout.load(path).score(TEXT) == heldout.Model(module.model).score(TEXT)
    with pytest.raises(heldout.HeldoutError, match="--format transformers"):
        heldout.load(path).export("heldout", "out")


def test_the_commands_take_a_checkpoint(cli, trained):
    path = trained["transformer"] / "checkpoints/last.ckpt"
    Path("a.txt").write_text(TEXT, "utf-8")
    result = cli("eval", path, "--text", "a.txt", "--json", "--out", "scores").json()
    assert result["nats"] == pytest.approx(heldout.load(path).evaluate(TEXT)["nats"])
    assert cli("report", "scores").code == 0
    assert cli("eval", path, "--text", "a.txt", "--protocol", "hf").code == 0
    assert cli("score", path, "a.txt", "--adapt").code == 0
    assert cli("eval", path).refused("--text")
    assert cli("eval", "nope.ckpt").refused("no checkpoint")
    assert cli("export", path, "--format", "transformers", "--out", "out").code == 0
    assert Path("out/model.safetensors").exists()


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
    with pytest.raises(heldout.HeldoutError, match="not a whole") as refusal:
        heldout.load("damaged.ckpt")
    assert "trust" not in str(refusal.value)
    for name in "pickled.ckpt", "named.ckpt":
        with pytest.raises(heldout.HeldoutError, match="trust_code"):
            heldout.load(name)
    assert not Path("made").exists()
    assert heldout.load("pickled.ckpt", trust_code=True).score("a")
