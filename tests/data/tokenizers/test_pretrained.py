"""Both kinds of pretrained tokenizer: a run's own copy, and the one behind `hf:`."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from support import ROOT, prose

from heldout import HeldoutError
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text
from heldout.support.errors import log

transformers = pytest.importorskip("transformers")

MARKED = "the old<|endoftext|>cat\n"
RELEASED = ROOT / "tests/released/v2"


@pytest.fixture
def warnings():
    """The messages that are logged as warnings during the test."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)


@pytest.fixture(params=["hf:", "run"])
def load(request):
    """Loads a model folder's tokenizer as `eval hf:` does, or as a run saves and reloads it."""

    def loaded(folder, special_tokens=False):
        if request.param == "hf:":
            return load_model(f"hf:{folder}", special_tokens=special_tokens).tokenizer
        tokenizer = load_tokenizer(str(folder)).with_conventions(special_tokens=special_tokens)
        return tokenizer_from_json(tokenizer.to_json())

    return loaded


def edited(folder, edit):
    """A copy of the model's folder, with `edit` applied to the content of its tokenizer.json."""
    path = Path(shutil.copytree(folder, "edited"), "tokenizer.json")
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return path.parent


def test_a_marker_is_text_and_one_warning_says_so(load, gpt2_folder, warnings):
    tokenizer = load(gpt2_folder)
    tokenizer.encode("the <old> cat")
    assert warnings == []
    for ids in (*tokenizer.encode_each(["a", MARKED]), tokenizer.encode(MARKED)):
        assert 0 not in ids
    [warning] = warnings
    assert "<|endoftext|>" in warning
    assert "--special-tokens" in warning


def test_special_tokens_are_read_as_transformers_reads_them(load, gpt2_folder, warnings):
    tokenizer = load(gpt2_folder, special_tokens=True)
    ids = tokenizer.encode(MARKED)
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(gpt2_folder)(MARKED).input_ids
    assert tokenizer.byte_lengths(MARKED, ids)[ids == 0].tolist() == [len("<|endoftext|>")]
    assert tokenizer.is_lossless(MARKED, ids)
    assert warnings == []


@pytest.mark.parametrize(
    "name", [RELEASED / "fine-tuned", f"hf:{RELEASED}/tiny-gpt2"], ids=["run", "hf"]
)
def test_a_text_that_repeats_the_start_token_gets_one_warning(name, warnings):
    tokenizer = load_model(name, special_tokens=True).tokenizer
    tokenizer.encode_each([MARKED, "<|endoftext|>a"])
    tokenizer.encode("<|endoftext|>a")
    [warning] = warnings
    assert "sees it twice" in warning


def test_training_warns_of_markers_or_keeps_reading_them(train, cli, gpt2_folder):
    Path("a.txt").write_text(prose(200).replace("\n", "<|endoftext|>\n"))
    borrowed = ["data.path=a.txt", "tokenizer=pretrained", f"tokenizer.name={gpt2_folder}"]
    for name in ("plain", "from-the-cache"):
        assert train(*borrowed, f"out={name}", model="ngram").err.count("--special-tokens") == 1
    result = train(*borrowed, "data.special_tokens=true", "out=run", model="ngram")
    assert "--special-tokens" not in result.err
    scores, theirs = Run("run").scores("validation"), load_model(f"hf:{gpt2_folder}").tokenizer
    assert len(scores.log_probs) == len(theirs.backend(scores.text.decode()).input_ids)
    assert cli("eval", "run", "--json").json()["nats"] == pytest.approx(scores.nats)
    assert 0 not in load_model("plain").tokenizer.encode(MARKED)
    assert 0 in load_model("plain", special_tokens=True).tokenizer.encode(MARKED)


def test_a_run_with_its_own_tokenizer_refuses_both_options(train):
    train("out=run", model="ngram")
    with pytest.raises(HeldoutError, match="special-tokens"):
        load_model("run", special_tokens=True)
    with pytest.raises(HeldoutError, match="start-token-text"):
        load_model("run", start_token_text="a")
    assert train("data.special_tokens=true", model="ngram", ok=False).refused("special_tokens")
    assert train("data.end_token=true", model="ngram", ok=False).refused("for fine-tuning")


@pytest.mark.parametrize("is_run", [False, True])
@pytest.mark.parametrize("start_token", ["first", "every"])
def test_another_start_token_precedes_the_text(is_run, start_token):
    name = RELEASED / "fine-tuned" if is_run else f"hf:{RELEASED / 'tiny-gpt2'}"
    model = load_model(name, start_token=start_token, start_token_text="\n")
    network = model.network.net.model if is_run else model.model
    ids = torch.tensor(model.tokenizer.encode("\nthe old").tolist())
    with torch.no_grad():
        log_probs = network(ids[None, :-1]).logits[0].log_softmax(-1)
    expected = log_probs.gather(1, ids[1:, None])[:, 0].tolist()
    assert score_text(model, "the old").log_probs.tolist() == pytest.approx(expected, abs=1e-5)
    assert (model.tokenizer.start_token_text, model.tokenizer.end_ids) == ("\n", {0})
    assert model.tokenizer.start_token_overridden
    assert not load_model(name, start_token_text="<|endoftext|>").tokenizer.start_token_overridden


@pytest.mark.parametrize("text", ["", "two words"])
def test_a_start_token_must_be_one_token(gpt2_folder, text):
    with pytest.raises(HeldoutError, match="exactly one"):
        load_model(f"hf:{gpt2_folder}", start_token_text=text)


def drop_a_byte(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["unused"] = vocabulary.pop("#")


def lowercase(content):
    content["normalizer"] = {"type": "Lowercase"}


def drop_merges(content):
    del content["model"]["merges"][5:]


@pytest.mark.parametrize(("edit", "read_as"), [(drop_a_byte, "a  B"), (lowercase, "a # b")])
def test_a_tokenizer_that_loses_text_warns_once(load, gpt2_folder, warnings, edit, read_as):
    tokenizer = load(edited(gpt2_folder, edit))
    assert tokenizer.is_lossless("a b", tokenizer.encode("a b"))
    assert warnings == []
    for _ in range(2):
        assert not tokenizer.is_lossless("a # B", tokenizer.encode("a # B"))
    [warning] = warnings
    assert f"'a # B' is read as '{read_as}'" in warning


@pytest.mark.parametrize("edit", [lowercase, drop_merges])
def test_one_vocabulary_with_other_rules_is_another_tokenizer(load, gpt2_folder, edit):
    original, other = load(gpt2_folder), load(edited(gpt2_folder, edit))
    assert original.sha256 == other.sha256
    assert original.rules_sha256 != other.rules_sha256


def test_a_tokenizer_has_the_same_hashes_however_it_is_loaded(gpt2_folder):
    backend = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([backend.pre_tokenizer])
    backend.model.continuing_subword_prefix = ""
    backend.save("respelled.json")
    loaded = [load_model(f"hf:{gpt2_folder}").tokenizer, load_tokenizer("respelled.json")]
    loaded += [load_tokenizer(str(gpt2_folder), with_start_token=True)]
    assert len({(each.sha256, each.rules_sha256) for each in loaded}) == 1
