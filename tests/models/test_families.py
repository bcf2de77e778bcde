"""Tiny random models of several families: scoring, fine-tuning, borrowed tokenizers and exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import chunked, losses, metrics, prose, weight_gap

import heldout
from heldout.data.tokenizers import pretrained
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

transformers = pytest.importorskip("transformers")

# Whether each expects its start token in every window, and what its configuration needs.
FAMILIES = {
    "llama": (True, {}),
    "gemma2": (True, {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 8}),
    "gpt_neox": (False, {}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, text_file):
    """As with Llama 2, the tokenizer adds a space and strips it. Gemma's adds no start token."""
    backend = tokenizers.SentencePieceBPETokenizer()
    special = ["<unk>", "<s>", "</s>"]
    backend.train(
        [str(text_file)], 90, special_tokens=special, initial_alphabet=["\n"], show_progress=False
    )
    result = {}
    for family, (_, extra) in FAMILIES.items():
        folder = result[family] = tmp_path_factory.mktemp(family)
        own = tokenizers.Tokenizer.from_str(backend.to_str())
        conventions = pretrained.Conventions(1 if family == "llama" else None)
        own.post_processor = conventions.post_processor(own)
        names = dict(zip(["unk_token", "bos_token", "eos_token"], special, strict=True))
        transformers.PreTrainedTokenizerFast(tokenizer_object=own, **names).save_pretrained(folder)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 96}
        config = transformers.AutoConfig.for_model(
            family, **sizes, **extra, max_position_embeddings=16, initializer_range=0.3
        )
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return result


def brute_force(folder, text, every):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, start = [1, *tokenizer(text, add_special_tokens=False).input_ids], 0
    for position in range(len(ids) - 1):
        start += 8 * (position - start >= 16)
        window = [1 if every else ids[start], *ids[start + 1 : position + 1]]
        yield model(torch.tensor([window])).logits[0, -1].log_softmax(-1)[ids[position + 1]].item()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_start_token_begins_every_window_of_a_model_that_expects_it(cli, folders, family):
    name, text, every = f"hf:{folders[family]}", " " + prose(4), FAMILIES[family][0]
    scores = score_text(load_model(name), text)
    np.testing.assert_allclose(
        scores.log_probs, [*brute_force(folders[family], text, every)], atol=1e-4
    )
    assert scores.protocol.start_token == ("every window" if every else "first window")
    assert scores.summary()["bits_per_byte"] == pytest.approx(scores.nats / len(text) / np.log(2))
    Path("a.txt").write_text(text)
    flag = ["--start-token", "first" if every else "every"]
    other = cli("eval", name, "--text", "a.txt", *flag, "--json").json()
    assert other["nats"] == pytest.approx(-sum(brute_force(folders[family], text, not every)))


def test_generation_past_the_window_begins_again_with_the_start_token(folders):
    ours = load_model(f"hf:{folders['llama']}")
    ids = ours.tokenizer.encode(prose(4))
    window = [1, *ids[-(ours.stride + len(ids) % ours.stride) :]]
    expected = ours.model(torch.tensor([window])).logits[0, -1].softmax(-1).max().item()
    [likeliest] = heldout.Model(ours).next(prose(4), top=1, token_healing=False)["tokens"]
    assert likeliest["probability"] == pytest.approx(expected)


@given(st.text(" \ntheold😀", max_size=300), st.lists(st.integers()))
def test_a_long_text_gets_the_ids_of_the_library(folders, gpt2_folder, text, cuts):
    for folder in (folders["llama"], gpt2_folder):
        theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        ours = pretrained.load_tokenizer(str(folder / "tokenizer.json"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pretrained, "_WINDOW", 64)
            patch.setattr(pretrained, "_MARGIN", 16)
            ids = np.concatenate(list(ours.encode_stream(chunked(text, cuts))))
            assert ours.byte_lengths(text, ids).sum() == len(text.encode())
        assert ids.tolist() == theirs.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("tied", [False, True])
def test_a_net_with_a_borrowed_tokenizer_compares_token_for_token(train, cli, gpt2_folder, tied):
    shutil.copy(gpt2_folder / "tokenizer.json", "t.json")
    head = ["model.head.cutoffs=[20,60]", f"model.head.tied={tied}"]
    train("tokenizer=pretrained", "tokenizer.name=t.json", *head, "out=run")
    Path("t.json").unlink()
    scores, model = Run("run").scores("validation"), load_model("run")
    assert cli("eval", "run", "--json").json()["nats"] == pytest.approx(scores.nats)
    ids = model.tokenizer.encode(scores.text.decode())
    assert ids.max() > 250
    assert (model.network.head.ranks[ids] < 60).all()
    [distribution], _ = model.next_log_probs(np.array([[model.tokenizer.start_id, *ids[:5]]]), None)
    assert np.exp(distribution).sum() == pytest.approx(1, abs=1e-5)
    assert distribution[ids[5]] == pytest.approx(scores.log_probs[5], abs=1e-5)
    loaded = heldout.LanguageModule.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert torch.equal(loaded.network.head.ranks, model.network.head.ranks)
    Path("a.txt").write_bytes(scores.text)
    assert cli("eval", f"hf:{gpt2_folder}", "--text", "a.txt", "--out", "theirs").code == 0
    assert cli("compare", "run", "theirs", "--json").json()["unit"] == "nats per token"


@pytest.fixture
def tune(cli):
    Path("a.txt").write_text(prose(200))
    common = ["data=custom", "data.path=a.txt", "trainer.max_steps=8", "optimizer.lr=0.01"]
    return lambda base, *more: cli(
        "train", f"init_from=hf:{base}", *common, "sample_tokens=5", *more
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning_starts_at_the_base_models_loss_and_exports_its_architecture(
    cli, tune, folders, family
):
    shutil.copytree(folders[family], "base")
    assert "Fine-tuning took" in tune("base", "out=run").err
    scores, rows = Run("run").scores("validation"), metrics("run")
    text, every = scores.text.decode(), FAMILIES[family][0]
    assert rows[0]["step"] == 0
    assert rows[0]["val_loss"] == pytest.approx(-np.mean([*brute_force("base", text, every)]))
    assert rows[-1]["val_loss"] < rows[0]["val_loss"] - 0.1
    shutil.rmtree("base")
    assert cli("eval", "run", "--json").json()["nats"] == pytest.approx(scores.nats)
    assert cli("export", "run", "--format", "transformers", "--out", "out").code == 0
    assert json.loads(Path("out/config.json").read_text())["model_type"] == family
    np.testing.assert_allclose(scores.log_probs, [*brute_force("out", text, every)], atol=1e-4)
    greedy = [heldout.load(e).generate("the", tokens=30, temperature=0) for e in ("run", "hf:out")]
    assert greedy[0] == greedy[1]


def test_fine_tuning_resumes_exactly_without_its_base(cli, tune, gpt2_folder, signal_at):
    shutil.copytree(gpt2_folder, "base")
    assert tune("base", "out=whole").code == 0
    with signal_at(3):
        assert tune("base", "out=run").code == 143
    shutil.rmtree("base")
    assert tune("base", "out=run", "resume=true", "optimizer=adamw").code == 0
    assert (losses("run"), weight_gap("run", "whole")) == (losses("whole"), 0)
    assert cli("report", "run", "whole").code == 0


def test_what_cannot_be_fine_tuned_is_refused_before_its_weights_are_read(tune, folders):
    shutil.copytree(folders["llama"], "base")
    Path("base/model.safetensors").unlink()
    assert tune("base", "model.width=32").refused("model.width")
    assert tune("base", "model.context=17").refused("at most 16")
    config = json.loads(Path("base/config.json").read_text()) | {"intermediate_size": 10**10}
    Path("base/config.json").write_text(json.dumps(config))
    assert tune("base").refused("GB of memory", "smaller model")
    assert not Path("runs").exists()
