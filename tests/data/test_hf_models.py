"""The conventions that are read from a model's configuration and tokenizer."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support import CASES, prose

import heldout
from heldout import HeldoutError
from heldout.data.hf_models import HfModel, context_limit_of, expects_start_token, start_id_of
from heldout.data.tokenizers.pretrained import Conventions
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

transformers = pytest.importorskip("transformers")


def template(turn, first=""):
    """A chat template that writes `first` once, and `turn` around each role and message."""
    turn = turn.replace("ROLE", "{{ m.role }}").replace("TEXT", "{{ m.content }}")
    return first + "{% for m in messages %}" + turn + "{% endfor %}"


CHATML = template("<|im_start|>ROLE\nTEXT<|im_end|>\n")
# bos, eos, whether the tokenizer adds bos, its chat template, and its model's type.
# Then the start token, and whether every window needs it.
CONVENTIONS = {
    "GPT-2": (("<|endoftext|>", "<|endoftext|>", False, None, "gpt2"), ("<|endoftext|>", False)),
    "DialoGPT": (
        ("<|endoftext|>", "<|endoftext|>", False, template("TEXT<|endoftext|>"), "gpt2"),
        ("<|endoftext|>", False),
    ),
    "Llama 2 chat": (("<s>", "</s>", True, template("<s>TEXT</s>"), "llama"), ("<s>", True)),
    "Gemma": (
        ("<bos>", "<end>", False, template("<turn>ROLE\nTEXT<end>", "<bos>"), "gemma2"),
        ("<bos>", True),
    ),
    "Qwen": ((None, "<|endoftext|>", False, CHATML, "qwen2"), ("<|endoftext|>", False)),
    "Qwen chat": ((None, "<|im_end|>", False, CHATML, "qwen2"), ("<|endoftext|>", False)),
    "SmolLM2 chat": (
        ("<|im_start|>", "<|im_end|>", False, CHATML, "llama"),
        ("<|endoftext|>", False),
    ),
    "ChatML with no template": (
        ("<|im_start|>", "<|im_end|>", False, None, "llama"),
        ("<|endoftext|>", False),
    ),
    "other role markers": (
        ("<turn>", "<end>", False, template("<turn>ROLE\nTEXT<end>"), "llama"),
        ("<|endoftext|>", False),
    ),
    "a template that refuses": (
        ("<bos>", "<end>", False, "{{ raise_exception('no') }}", "gpt2"),
        ("<bos>", False),
    ),
}


@pytest.mark.parametrize("family", CONVENTIONS)
def test_the_start_token_is_what_preceded_a_document_in_pretraining(gpt2_folder, family):
    (bos, eos, adds_bos, chat_template, model_type), (start, every_window) = CONVENTIONS[family]
    backend = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    backend.add_special_tokens([each for each in (bos, eos, "<|im_start|>", "<turn>") if each])
    added = backend.token_to_id(bos) if adds_bos else None
    backend.post_processor = Conventions(added).post_processor(backend)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=chat_template
    )
    assert tokenizer.convert_ids_to_tokens(start_id_of(tokenizer)) == start
    config = transformers.AutoConfig.for_model(model_type)
    assert expects_start_token(config, tokenizer) == every_window


@pytest.mark.slow
@pytest.mark.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
def test_plain_text_does_not_follow_a_chat_models_role_marker(cli, downloaded):
    text = ["--text", CASES / "five-sentences.txt", "--per", "line", "--json"]
    found = cli("eval", f"hf:{downloaded}", *text).json()
    assert found["perplexity"] == pytest.approx(71.95, abs=0.01)


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        (50256, None, (0,)),  # the class's default, which this vocabulary lacks
        ([7, 0], None, (0, 7)),
        (0, [0, 9], (0, 9)),
        (None, 9, (0, 9)),  # an ordinary token stops generation, but closes no document
    ],
)
def test_end_tokens_come_from_both_configurations(gpt2_folder, config, generation, expected):
    folder = Path(shutil.copytree(gpt2_folder, "model"))
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"eos_token_id": config}))
    (folder / "generation_config.json").unlink()
    if generation:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    model = HfModel("model")
    assert model.end_ids(model.tokenizer()) == expected


BERT_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT_SIZES |= {"intermediate_size": 8, "vocab_size": 300}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mpt", {"max_seq_len": 12, "d_model": 8, "n_heads": 2, "n_layers": 1, "vocab_size": 300}),
        ("roberta", BERT_SIZES | {"max_position_embeddings": 14, "is_decoder": True}),
    ],
)
def test_the_window_is_the_longest_input_that_the_model_takes(gpt2_folder, model_type, settings):
    shutil.copytree(gpt2_folder, "model")
    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    model = load_model("hf:model")
    assert score_text(model, prose(3)).protocol.window == 12
    with pytest.raises((RuntimeError, IndexError)):
        model.model(torch.full((1, 13), 5), use_cache=False)


@pytest.mark.parametrize(("model_type", "extra"), [("bloom", {"seq_length": 8}), ("mamba", {})])
def test_some_models_have_no_context_limit(model_type, extra):
    assert context_limit_of(transformers.AutoConfig.for_model(model_type, **extra)) is None


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "xlm", "t5"])
@pytest.mark.parametrize("trust_code", [False, True])
def test_an_encoder_is_refused_by_its_configuration_alone(model_type, trust_code):
    transformers.AutoConfig.for_model(model_type).save_pretrained("model")
    with pytest.raises(HeldoutError, match="not a causal"):
        load_model("hf:model", trust_code=trust_code)


def test_an_encoder_cannot_be_fine_tuned(cli, text_file):
    transformers.BertConfig().save_pretrained("bert")
    data = ["data=custom", f"data.path={text_file}"]
    assert cli("train", "init_from=hf:bert", *data).refused("not a causal")


def test_an_encoder_that_its_configuration_hides_is_refused_by_its_gradient(gpt2_folder):
    shutil.copytree(gpt2_folder, "model")
    config = transformers.AutoConfig.for_model("bert-generation", **BERT_SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    with pytest.raises(HeldoutError, match="not a causal"):
        load_model("hf:model")


def changed_copy(folder, file, **changes):
    path = Path(shutil.copytree(folder, "model"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"n_layer": 1}, "unused, such as transformer.h.1."),
        ("config.json", {"n_layer": 3}, "missing, such as transformer.h.2."),
        ("config.json", {"vocab_size": 310}, "wte.weight has the shape [300, 16]"),
        ("tokenizer_config.json", {"bos_token": "<new>"}, "start token has the id 300"),
    ],
)
@pytest.mark.slow
def test_a_model_whose_files_do_not_fit_each_other_is_refused(
    cli, gpt2_folder, text_file, file, changes, cause
):
    changed_copy(gpt2_folder, file, **changes)
    assert cli("eval", "hf:model", "--text", text_file).refused(cause)
    data = ["data=custom", f"data.path={text_file}"]
    assert cli("train", "init_from=hf:model", *data).refused(cause)


def test_a_token_that_the_model_lacks_is_refused_only_where_it_occurs(gpt2_folder):
    changed_copy(gpt2_folder, "tokenizer_config.json", pad_token="<pad>")
    model = heldout.load("hf:model", special_tokens=True)
    assert model.evaluate("a")["nats"] > 0
    for method in (model.evaluate, model.next):
        with pytest.raises(HeldoutError, match="id 300"):
            method("a<pad>")


def test_stored_buffers_load_but_compiled_or_damaged_weights_do_not(cli, gpt2_folder):
    path = Path(shutil.copytree(gpt2_folder, "model"), "model.safetensors")
    weights = load_file(path)
    save_file(weights | {"transformer.h.0.attn.masked_bias": torch.ones(1)}, path)
    nats = heldout.load(f"hf:{gpt2_folder}").evaluate("a")["nats"]
    assert heldout.load("hf:model").evaluate("a")["nats"] == pytest.approx(nats, rel=1e-5)
    save_file({f"_orig_mod.{name}": each for name, each in weights.items()}, path)
    assert cli("next", "hf:model").refused("compiled")
    path.write_bytes(path.read_bytes()[:1000])
    assert cli("next", "hf:model").refused("Cannot load")


@pytest.mark.slow
def test_a_revision_names_a_checkpoint_everywhere(cli, train, gpt2_folder, monkeypatch):
    """The Hub's cache holds two commits, which differ in their weights and their tokenizers."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    repository, commits = Path("hub/models--own--net"), {"main": "a" * 40, "step1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for name, commit in commits.items():
        (repository / "refs" / name).write_text(commit)
        folder = shutil.copytree(gpt2_folder, repository / "snapshots" / commit)
    weights = load_file(folder / "model.safetensors")
    save_file({name: each / 2 for name, each in weights.items()}, folder / "model.safetensors")
    content = json.loads((folder / "tokenizer.json").read_text())
    del content["model"]["merges"][5:]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    Path("a.txt").write_text(prose(30))
    expected = heldout.load(f"hf:{folder}").evaluate(prose(30))
    for revision in ("step1", commits["step1"]):
        found = cli("eval", f"hf:own/net@{revision}", "--text", "a.txt", "--json").json()
        assert (found["nats"], found["protocol"]["revision"]) == (expected["nats"], "b" * 40)
    assert heldout.load("hf:own/net").evaluate(prose(30))["protocol"]["revision"] == "a" * 40
    train("tokenizer=pretrained", "tokenizer.name=own/net@step1", "out=borrowed", model="ngram")
    assert heldout.load("borrowed").evaluate(prose(30))["tokens"] == expected["tokens"]
    tuning = ["init_from=hf:own/net@step1", "budget.steps=1", "lr_scale=1e-9", "sample_tokens=0"]
    assert cli("train", "data=custom", "data.path=a.txt", *tuning, "out=tuned").code == 0
    assert heldout.load("tuned").evaluate(prose(30))["nats"] == pytest.approx(expected["nats"])
    assert Path("tuned/base_model/tokenizer.json").exists()
    assert cli("next", "hf:own/net@step2").refused("own/net@step2")
    assert cli("next", f"hf:{gpt2_folder}@step1").refused("no revisions")


def test_an_adapter_is_refused_with_the_way_to_merge_it(cli, gpt2_folder, text_file):
    Path("lora").mkdir()
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(gpt2_folder)}
    Path("lora/adapter_config.json").write_text(json.dumps(adapter))
    assert cli("eval", "hf:lora", "--text", text_file).refused("LoRA", "merge_and_unload")
    data = ["data=custom", f"data.path={text_file}"]
    assert cli("train", "init_from=hf:lora", *data).refused("merge_and_unload")
    shutil.copytree(gpt2_folder, "lora", dirs_exist_ok=True)  # beside the base model's weights
    assert cli("eval", "hf:lora", "--text", text_file).refused("merge_and_unload")
