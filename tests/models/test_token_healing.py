import io
import math
import sys

import numpy as np
import pytest
import tokenizers
from support import TINY

import heldout
from heldout.cli import main
from heldout.models.sampling import find_cuts
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_sequences


@pytest.fixture(scope="module")
def models(text_file, gpt2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe")
    data = ["data=custom", f"data.path={text_file}", "data.split=[0.98,0.02]", "tokenizer=bpe"]
    kinds = ["transformer", "ngram"]
    runs = {kind: heldout.train(*data, *TINY[kind], f"out={folder / kind}") for kind in kinds}
    assert main.run(["mix", *map(str, runs.values()), "--out", str(folder / "mixture")]) == 0
    return runs | {"mixture": folder / "mixture", "hf": f"hf:{gpt2_folder}"}


def test_a_word_is_completed_unless_healing_is_off(cli, models, monkeypatch):
    model, greedy = heldout.load(models["ngram"]), {"tokens": 1, "temperature": 0}
    assert model.generate("the old sparr", **greedy).split()[0] == "ow"
    assert not model.generate("the old sparr", **greedy, token_healing=False).startswith("ow")
    assert model.generate("the old sparr", tokens=0) == ""
    assert model.generate("the old sparr", **greedy, stop=["w", "sparr"]) == "o"
    assert not model.generate("the old ", **greedy).startswith(" ")
    options = [models["ngram"], "--tokens", 1, "--temperature", 0]
    assert cli("generate", *options, "--prompt", "the old mill").out.startswith("the old miller ")
    assert "miller" not in cli("generate", *options, "--prompt", "a mill", "--no-token-healing").out
    monkeypatch.setattr(sys, "stdin", io.StringIO("the old mill\nthe cle\n"))
    first, second = cli("chat", *options).out.splitlines()
    assert (first.split()[2], second.split()[1]) == ("miller", "clever")


@pytest.mark.parametrize("kind", ["transformer", "ngram", "mixture", "hf"])
@pytest.mark.parametrize("prompt", ["the old sparr", "the ", "t"])
def test_next_weighs_every_token_across_the_prompts_end(cli, models, kind, prompt):
    model = load_model(models[kind])
    tokenizer, size = model.tokenizer, model.next_log_probs(np.array([[0]]), None)[0].size
    texts = [tokenizer.decode([token]) for token in range(size)]
    expected = {}
    for cut in range(len(prompt)):
        for token, text in enumerate(texts):
            if text.startswith(prompt[cut:]):
                ids = np.append(tokenizer.encode(prompt[:cut]), token)
                [log_probs] = score_sequences(model, [ids], model.window, model.stride)
                expected[token, text[len(prompt) - cut :]] = math.exp(log_probs.sum())
    total = sum(expected.values())
    options = ["--prompt", prompt, "--top", size, "--json", "--token-healing"]
    tokens = cli("next", models[kind], *options).json()["tokens"]
    assert {(each["id"], each["text"]): each["probability"] for each in tokens} == pytest.approx(
        {key: probability / total for key, probability in expected.items()}, rel=1e-3
    )


@pytest.mark.parametrize("kind", ["transformer", "mixture", "hf"])
def test_generation_goes_on_from_the_healed_tokens(models, kind):
    model, greedy = heldout.load(models[kind]), {"tokens": 4, "temperature": 0}
    added = model.next("the old", token_healing=True)["tokens"][0]["text"]
    rest = model.generate("the old" + added, **greedy, token_healing=False)
    assert model.generate("the old", **greedy) == added + rest


def test_samples_that_heal_in_different_ways_share_a_batch(models):
    model, settings = (
        heldout.load(models["transformer"]),
        {"tokens": 2, "temperature": 3, "seed": 0},
    )
    samples = model.samples("the old sparr", 12, **settings)
    assert samples[0] == model.generate("the old sparr", **settings)
    assert samples[:5] == model.samples("the old sparr", 5, **settings)


@pytest.mark.parametrize("kind", ["transformer", "mixture", "hf"])
def test_a_word_is_at_least_as_likely_as_its_usual_tokens_say(models, kind):
    model = heldout.load(models[kind])
    for each in model.next("the old", words=True, top=3, token_healing=False)["words"]:
        [row] = model.score(each["text"] + " a", prefix="the old", newline=False)
        assert math.exp(-row["nats"]) < each["probability"] < 1


@pytest.mark.parametrize("prompt", ["the old ", "the old sparr", "the old sparrow"])
def test_next_heals_a_prompt_only_if_generate_would_change_its_end(cli, models, prompt):
    model, is_whole = heldout.load(models["ngram"]), prompt == "the old sparrow"
    found = cli("next", models["ngram"], "--prompt", prompt, "--json").json()
    assert found == model.next(prompt, token_healing=not is_whole)
    assert found != model.next(prompt, token_healing=is_whole)
    assert (text := found["tokens"][0]["text"])
    assert model.generate(prompt, tokens=1, temperature=0).startswith(text)


def test_a_tokenizer_that_adds_a_space_before_the_text(text_file):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train([str(text_file)], 200, show_progress=False)
    backend.save("pieces.json")
    data = ["data=custom", f"data.path={text_file}", "model=ngram", "sample_tokens=0"]
    model = heldout.load(heldout.train(*data, "tokenizer=pretrained", "tokenizer.name=pieces.json"))
    for prompt in ("sparr", "the old sparr"):
        assert model.generate(prompt, tokens=1, temperature=0).startswith("ow ")


def test_special_tokens_and_split_characters_are_left_alone(models):
    model = load_model(models["hf"], special_tokens=True)
    [end_id] = model.tokenizer.end_ids
    cuts = find_cuts(model, "the <")
    assert cuts
    assert not any(end_id in cut.candidates for cut in cuts)
    assert find_cuts(model, "the<|endoftext|>") == find_cuts(model, "the 😀") == []
    assert all(end_id in cut.kept_ids for cut in find_cuts(model, "<|endoftext|>the"))


def test_a_replacement_character_is_not_taken_for_part_of_another(models):
    assert find_cuts(load_model(models["ngram"]), "caf\ufffd") == []
