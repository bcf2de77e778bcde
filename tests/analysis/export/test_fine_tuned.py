"""A fine-tuned model's export, and the files that runs/base_model.py keeps for it."""

import json
import resource
import shutil
from pathlib import Path

import gguf
import pytest
import tokenizers
from support import prose, snapshot

import heldout
from heldout.cli import main
from heldout.runs.base_model import copy_base_model_files
from heldout.runs.folder import Run

transformers = pytest.importorskip("transformers")

TEMPLATE = "{% for turn in messages %}<user>{{ turn.content }}<turn>{% endfor %}"


@pytest.fixture(scope="module")
def originals(tmp_path_factory, isolated_environment):
    """A folder with a tiny chat model, `base`, and a `run` that was fine-tuned from it."""
    folder = tmp_path_factory.mktemp("chat")
    (folder / "a.txt").write_text(prose(60))
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<turn>"]
    backend.train([str(folder / "a.txt")], 280, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        **dict(zip(["pad_token", "bos_token", "eos_token"], special, strict=False)),
        chat_template=TEMPLATE,
        padding_side="left",
    )
    tokenizer.add_tokens(["<user>"])
    tokenizer.save_pretrained(folder / "base")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "vocab_size": 281, "max_position_embeddings": 16}
    config = transformers.LlamaConfig(**sizes, pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    # transformers loads a temperature without do_sample, and will not save one.
    settings = {"eos_token_id": [2, 3], "pad_token_id": 0, "temperature": 0.6}
    (folder / "base/generation_config.json").write_text(json.dumps(settings))
    data = ["data=custom", f"data.path={folder}/a.txt", "trainer.max_steps=1", "sample_tokens=1"]
    assert main.run(["train", *data, f"init_from=hf:{folder}/base", f"out={folder}/run"]) == 0
    return folder


@pytest.fixture
def run(originals):
    """A copy of that run, whose base model is the copy `base`. A test may change both."""
    shutil.copytree(originals, ".", dirs_exist_ok=True)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(str(originals), str(Path.cwd())))
    return Run("run")


def export(cli):
    return cli("export", "run", "--format", "transformers", "--out", "out")


def assert_base_settings_are_kept():
    settings = transformers.AutoModelForCausalLM.from_pretrained("out").generation_config
    assert (settings.eos_token_id, settings.pad_token_id, settings.temperature) == ([2, 3], 0, 0.6)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.pad_token, tokenizer.padding_side) == ("<pad>", "left")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_dict=False)
    assert tokenizer.convert_ids_to_tokens(chat) == ["<user>", "a", "<turn>"]
    assert not Path("out/base_model").exists()


def test_an_export_keeps_the_settings_of_a_base_model_that_is_gone(cli, run):
    shutil.rmtree("base")
    assert {path.suffix for path in run.base_model.iterdir()} == {".json", ".jinja"}
    assert export(cli).err == ""
    assert_base_settings_are_kept()


def test_a_run_without_a_copy_takes_the_settings_from_its_base_model(cli, run):
    shutil.rmtree(run.base_model)
    before = snapshot("run")
    assert "has now" in export(cli).err
    assert_base_settings_are_kept()
    assert snapshot("run") == before


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_without_a_copy_or_its_base_model_uses_its_config(cli, run, is_replaced):
    shutil.rmtree(run.base_model)
    if is_replaced:  # by a tokenizer with the same vocabulary and other merges
        tokenizer = json.loads(Path("base/tokenizer.json").read_text("utf-8"))
        tokenizer["model"]["merges"].pop()
        Path("base/tokenizer.json").write_text(json.dumps(tokenizer))
    else:
        shutil.rmtree("base")
    assert "is gone or has changed" in export(cli).err
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 2, 0)
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer("a").input_ids[0] == tokenizer.bos_token_id  # as a Llama expects


def test_a_checkpoint_does_not_blame_its_base_model(cli, run):
    result = cli("export", run.checkpoint, "--format", "transformers", "--out", "out")
    assert "Only a run keeps" in result.err
    assert "gone" not in result.err
    assert "model_input_names" in json.loads(Path("out/tokenizer_config.json").read_text())


def test_an_export_leaves_the_loaded_tokenizer_as_it_was(run):
    model = heldout.load(run.checkpoint)
    before = model.tokenizer.to_json()
    model.export("transformers", "out")
    assert model.tokenizer.to_json() == before


def test_a_chosen_start_token_is_exported_or_refused(run):
    model = heldout.load("run", start_token_text="<turn>")
    file = gguf.GGUFReader(model.export("gguf", "a.gguf"))
    assert file.get_field("tokenizer.ggml.bos_token_id").contents() == 3
    for format in "transformers", "heldout":
        with pytest.raises(heldout.HeldoutError, match="start token"):
            model.export(format, "out")


def test_an_export_stops_at_the_token_that_closed_documents_in_training(cli, gpt2_folder):
    """This GPT-2's tokenizer ends with id 0, and its configuration kept the default of 50256."""
    lines = [json.dumps({"text": line}) + "\n" for line in prose(40).splitlines() if line]
    Path("a.jsonl").write_text("".join(lines))
    data = ["data=custom", "data.path=a.jsonl", "trainer.max_steps=1", "sample_tokens=1"]
    fine_tuning = [f"init_from=hf:{gpt2_folder}", "data.end_token=true"]
    assert cli("train", *data, *fine_tuning, "out=run").code == 0
    assert export(cli).code == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert model.generation_config.eos_token_id == [50256, 0]


def test_the_files_pass_from_run_to_run_and_are_never_replaced(run, trained):
    def files(run):
        return {path.name: content for path, content in snapshot(run.base_model).items()}

    expected = files(run)
    copy_base_model_files("run", Run("child").base_model)
    shutil.rmtree(run.base_model)
    copy_base_model_files("run", Run("child-of-copyless").base_model)
    Path("base/chat_template.jinja").write_text("changed")
    copy_base_model_files("hf:base", Run("child").base_model)
    assert files(Run("child")) == files(Run("child-of-copyless")) == expected
    for source in (str(trained["lstm"]), "gone", f"hf:{Path.cwd()}/gone"):
        copy_base_model_files(source, Run("other").base_model)
    assert not Run("other").base_model.exists()


@pytest.mark.parametrize("failing_file", ["model.safetensors", "tokenizer.json"])
def test_a_write_that_fails_exits_2_and_leaves_nothing(cli, run, failing_file, monkeypatch):
    """A limit on a file's size fails as a full disk does, inside safetensors or tokenizers."""
    shutil.rmtree(run.base_model)
    if failing_file == "tokenizer.json":
        monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", lambda *_: None)
    before, limits = set(Path().iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        result = export(cli)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.refused("out: File too large", "free space")
    assert set(Path().iterdir()) == before
