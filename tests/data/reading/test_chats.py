"""A chat model reads its markers, and `messages` through its template, as transformers does."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import CASES, prose

import heldout
from heldout.models.pretrained import PretrainedModel
from heldout.runs.folder import Run

transformers = pytest.importorskip("transformers")

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>END{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "ends in a newline": TURNS.replace("END", "\n"),
    "begins with the start token": "{{ bos_token }}" + TURNS.replace("END", ""),
}
CHATS = [json.loads(line)["messages"] for line in (CASES / "chat.jsonl").read_text().splitlines()]


class Theirs:
    """A chat model in transformers."""

    def __init__(self, folder):
        self.name = f"hf:{folder}"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    def text(self, chat, **options):
        return self.tokenizer.apply_chat_template(chat, tokenize=False, **options)

    def ids(self, text):
        text = "<|endoftext|>" + text.removeprefix("<|endoftext|>")
        return torch.tensor([self.tokenizer(text).input_ids])

    def nats(self, text):
        ids = self.ids(text)
        return self.model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)


@pytest.fixture(scope="module", params=TEMPLATES)
def theirs(request, gpt2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2_folder)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|im_start|>"})
    tokenizer.chat_template = TEMPLATES[request.param]
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 302, "n_positions": 256, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.GPT2Config.from_pretrained(gpt2_folder, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return Theirs(folder)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_each_chat_is_scored_whole_with_its_template(cli, theirs):
    texts, model = [theirs.text(chat) for chat in CHATS], heldout.load(theirs.name)
    expected = pytest.approx(list(map(theirs.nats, texts)), rel=1e-5)
    speakers = {"user": "human", "assistant": "gpt"}
    share_gpt = [[{"from": speakers[e["role"]], "value": e["content"]} for e in c] for c in CHATS]
    write("share.jsonl", [{"conversations": each} for each in share_gpt])
    for rows in (
        cli("score", theirs.name, CASES / "chat.jsonl").rows(),
        list(model.score_files("share.jsonl", per="document")),
        model.score(CHATS),
    ):
        assert [row["nats"] for row in rows] == expected
        assert all(row["bits_per_byte"] for row in rows)
    for flags, nats in [
        (["--per", "line"], sum(expected.expected)),
        (["--per", "document"], sum(expected.expected)),
        ([], theirs.nats("".join(texts))),
    ]:
        found = cli("eval", theirs.name, "--text", CASES / "chat.jsonl", "--json", *flags).json()
        assert found["nats"] == pytest.approx(nats, rel=1e-5)
        assert found["protocol"]["special_tokens"]


def test_typed_markers_are_tokens(theirs):
    model, text = heldout.load(theirs.name), theirs.text(CHATS[0]) + "the cat\n"
    assert model.evaluate(text)["nats"] == pytest.approx(theirs.nats(text), rel=1e-5)
    assert "special_tokens" not in model.evaluate("the cat")["protocol"]


def test_an_answer_is_scored_after_its_question(theirs):
    write("a.jsonl", [{"prompt": CHATS[0][:1], "completion": CHATS[0][1:]}])
    [row] = heldout.load(theirs.name).score_files("a.jsonl", prefix_column="prompt")
    question = theirs.nats(theirs.text(CHATS[0][:1], add_generation_prompt=True))
    assert row["nats"] == pytest.approx(theirs.nats(theirs.text(CHATS[0])) - question, rel=1e-4)


def test_a_prompt_of_messages_is_answered(cli, theirs, monkeypatch):
    model, greedy = heldout.load(theirs.name), {"tokens": 3, "temperature": 0}
    chat, answers = [], []
    for line in ("the cat", "a fox"):
        chat.append({"role": "user", "content": line})
        ids = theirs.ids(theirs.text(chat, add_generation_prompt=True))
        likeliest = theirs.model(ids).logits[0, -1].softmax(-1).max().item()
        assert model.next(chat)["tokens"][0]["probability"] == pytest.approx(likeliest, rel=1e-4)
        answers.append(model.generate(chat, **greedy))
        chat.append({"role": "assistant", "content": answers[-1]})
    fed, original = [], PretrainedModel.next_log_probs
    spy = lambda *given: fed.extend(given[1].tolist()) or original(*given)  # noqa: E731
    monkeypatch.setattr(PretrainedModel, "next_log_probs", spy)
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\na fox\n"))
    assert cli("chat", theirs.name, "--tokens", 3, "--temperature", 0).code == 0
    assert ids[0].tolist() in fed


def test_a_template_may_refuse_a_chat_and_never_sees_todays_date(cli, gpt2_folder):
    template = "{{ strftime_now('%Y') }}{% if messages[1] %}{{ raise_exception('one') }}{% endif %}"
    Path(shutil.copytree(gpt2_folder, "model"), "chat_template.jinja").write_text(template)
    assert cli("score", "hf:model", CASES / "chat.jsonl").refused("record 1", "template")
    assert heldout.load("hf:model").score([CHATS[0][:1]])[0]["text"] == "2025"


@pytest.mark.slow
def test_fine_tuning_trains_on_the_template_and_keeps_it(cli, theirs):
    lines = list(filter(None, prose(120).splitlines()))
    chats = [[CHATS[0][0] | {"content": a}, CHATS[0][1] | {"content": a[::-1]}] for a in lines]
    write("a.jsonl", [{"messages": chat} for chat in chats])
    data = ["data=custom", "data.path=a.jsonl", "data.split=[0.8,0.1,0.1]"]
    tuning = [f"init_from={theirs.name}", "budget.steps=1", "lr_scale=1e-9", "sample_tokens=0"]
    heldout.train(*data, *tuning, "data.score_repeats=true", "out=run")
    scores = Run(Path("run")).scores("validation")
    held_out = [text for text in map(theirs.text, chats) if text in scores.text.decode()]
    assert sum(map(len, held_out)) == len(scores.text)
    assert cli("eval", "run", "--json").json()["nats"] == pytest.approx(scores.nats)
    assert cli("eval", "run", "--split", "test", "--json").json()["protocol"]["special_tokens"]
    expected = [theirs.nats(theirs.text(chat)) for chat in CHATS]
    rows = cli("score", "run", CASES / "chat.jsonl").rows()
    assert [row["nats"] for row in rows] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
def test_a_published_chat_model(cli, downloaded):
    theirs = Theirs(downloaded)
    expected = [theirs.nats(theirs.text(chat)) for chat in CHATS]
    rows = cli("score", theirs.name, CASES / "chat.jsonl").rows()
    assert [row["nats"] for row in rows] == pytest.approx(expected, rel=1e-5)
    rows = cli("score", theirs.name, CASES / "chat.jsonl", "--start-token-text=<|im_start|>").rows()
    # This is the loss that transformers gives for the template's ids alone.
    assert (rows[0]["tokens"], rows[0]["nats"]) == (45, pytest.approx(174.988, abs=0.01))
