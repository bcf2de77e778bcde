import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import prose

import heldout
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def theirs(gpt2_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(gpt2_folder)


def test_each_token_equals_transformers_own_value(gpt2_folder, theirs):
    (model, tokenizer), text = theirs, prose(8) + "naïve 😀\n"
    ids, expected, start = [tokenizer.bos_token_id, *tokenizer(text).input_ids], [], 0
    for position in range(len(ids) - 1):
        start += 16 * (position - start >= 32)
        logits = model(torch.tensor([ids[start : position + 1]])).logits[0, -1]
        expected.append(logits.log_softmax(-1)[ids[position + 1]].item())
    scores = score_text(load_model(f"hf:{gpt2_folder}"), text)
    np.testing.assert_allclose(scores.log_probs, expected, atol=1e-4)
    assert scores.lossless
    assert scores.byte_lengths.sum() == len(text.encode())


@pytest.mark.parametrize("stride", [32, 16, 31])
def test_the_hf_protocol_equals_the_loss_of_masked_labels(cli, gpt2_folder, theirs, stride):
    (model, tokenizer), text = theirs, prose(12)
    ids, nats, count, done = torch.tensor([tokenizer(text).input_ids]), 0.0, 0, 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + 32]
        labels = window.clone()
        labels[:, : max(0, done - start)] = -100
        if scored := (labels[:, 1:] != -100).sum().item():
            nats, count = nats + model(window, labels=labels).loss.item() * scored, count + scored
        done = start + 32
    Path("a.txt").write_text(text)
    options = ["--protocol", "hf", "--stride", stride, "--json"]
    found = cli("eval", f"hf:{gpt2_folder}", "--text", "a.txt", *options).json()
    assert (found["tokens"], found["nats"]) == (count, pytest.approx(nats, rel=1e-5))


def test_a_typed_control_token_is_text(gpt2_folder):
    tokenizer = load_model(f"hf:{gpt2_folder}").tokenizer
    assert tokenizer.start_id not in tokenizer.encode("a <|endoftext|> b")


def test_greedy_generation_equals_transformers(gpt2_folder, theirs):
    model, tokenizer = theirs
    ids = [tokenizer.bos_token_id, *tokenizer("the old").input_ids]
    prompt_length = len(ids)
    for _ in range(12):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    greedy = {"tokens": 12, "temperature": 0, "token_healing": False, "ignore_eos": True}
    ours = heldout.load(f"hf:{gpt2_folder}").generate("the old", **greedy)
    assert ours == tokenizer.decode(ids[prompt_length:]).rstrip("\ufffd")


def test_a_tokenizer_with_no_offsets_scores_only_whole_lines(cli):
    transformers.ByT5Tokenizer().save_pretrained("model")
    config = transformers.GPT2Config(vocab_size=384, n_embd=4, n_head=1, n_layer=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    Path("a.txt").write_text("abc\n")
    assert cli("score", "hf:model", "a.txt").rows()[0]["tokens"] == 4
    assert cli("eval", "hf:model", "--text", "a.txt").refused("tokenizer.json")


def test_models_that_are_not_causal_or_not_there_are_refused(cli, gpt2_folder, text_file):
    shutil.copytree(gpt2_folder, "bert")
    config = transformers.BertConfig(
        vocab_size=300,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    assert cli("eval", "hf:bert", "--text", text_file).refused("not a causal")
    assert cli("eval", "hf:nobody/nothing", "--text", text_file).refused("Cannot load")
    assert cli("eval", f"hf:{gpt2_folder}").refused("--text FILE")
