"""The flags for a pretrained model's special tokens, from the command line to the protocol."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT

import heldout
from heldout.runs.folder import Run
from heldout.runs.loading import load_model

transformers = pytest.importorskip("transformers")

END = "<|endoftext|>"
TEXT = f"the cat{END}a fox\n"


@pytest.fixture(scope="module")
def nats_in_transformers(gpt2_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2_folder)

    def nats(start, text):
        ids = torch.tensor([tokenizer(start).input_ids + tokenizer(text).input_ids])
        return pytest.approx(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1), rel=1e-5)

    return nats


def test_the_flags_give_transformers_results(cli, gpt2_folder, nats_in_transformers):
    Path("a.txt").write_text(TEXT)
    name, flags = f"hf:{gpt2_folder}", ["--special-tokens", "--start-token-text", "."]
    summary = cli("eval", name, "--text", "a.txt", "--json", *flags).json()
    model = heldout.load(name, special_tokens=True, start_token_text=".")
    [row] = cli("score", name, "a.txt", *flags).rows()
    for result in (summary, row, model.evaluate(TEXT)):
        assert result["nats"] == nats_in_transformers(".", TEXT)
    expected = {"start_token_text": ".", "start_token_overridden": True, "special_tokens": True}
    assert summary["protocol"].items() >= expected.items()
    assert cli("next", name, "--prompt", TEXT, "--json", *flags).json() == model.next(TEXT)
    [sample] = cli(
        "generate", name, "--prompt", TEXT, "--seed", 0, "--tokens", 5, "--json", *flags
    ).rows()
    assert sample["text"] == model.generate(TEXT, seed=0, tokens=5)
    default = heldout.load(name).evaluate(TEXT)["protocol"]
    assert {key: default.get(key) for key in expected} == dict.fromkeys(expected) | {
        "start_token_text": END
    }


def test_the_hf_protocol_reads_markers_as_special_tokens(cli, gpt2_folder, nats_in_transformers):
    Path("a.txt").write_text(TEXT)
    command = ["eval", f"hf:{gpt2_folder}", "--text", "a.txt", "--protocol", "hf", "--json"]
    summary = cli(*command).json()
    assert summary["nats"] == nats_in_transformers("", TEXT)
    assert summary["protocol"]["special_tokens"]
    assert "start_token_text" not in summary["protocol"]
    assert cli(*command, "--start-token-text", ".").refused("no start token")


def test_an_older_run_keeps_its_own_protocol_apart_from_the_others(cli):
    shutil.copytree(ROOT / "tests/released/v2/fine-tuned", "run")
    own = cli("eval", "run", "--json").json()["protocol"]["start_token_text"]
    assert cli("eval", "run", "--start-token-text", own).code == 0
    assert Run("run").other_scores("validation") == []
    for flags in (["--start-token-text", "/"], ["--start-token-text", "."], ["--special-tokens"]):
        assert cli("eval", "run", *flags).code == 0
    assert len(Run("run").other_scores("validation")) == 3


def test_generation_stops_at_the_end_token(cli, gpt2_folder):
    name, greedy = f"hf:{gpt2_folder}", {"temperature": 0, "tokens": 6, "token_healing": False}
    model = load_model(name)
    tokenizer, ids = model.tokenizer, []
    for _ in range(6):
        log_probs, _ = model.next_log_probs(np.array([[tokenizer.start_id, *ids]]), None)
        ids.append(int(log_probs.argmax()))
    end_id = next(token for token in ids if token != ids[0])
    shutil.copytree(gpt2_folder, "stops")
    transformers.GenerationConfig(eos_token_id=end_id).save_pretrained("stops")
    before_end, whole = (
        tokenizer.decode(each).rstrip("\ufffd") for each in (ids[: ids.index(end_id)], ids)
    )
    assert heldout.load("hf:stops").generate(**greedy) == before_end != whole
    options = ["--temperature", 0, "--tokens", 6, "--json", "--ignore-eos"]
    assert cli("generate", "hf:stops", *options).rows()[0]["text"] == whole
