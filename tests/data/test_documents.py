"""Where documents end, and the end token that closes them in fine-tuning."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import prose

from heldout.data.corpus import prepare
from heldout.data.documents import DocumentText
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.runs.folder import Run
from heldout.runs.loading import load_model

RECORDS = [f"é {i} one.\nand {i} $\n" for i in range(30)]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps({"text": each}) + "\n" for each in records))


def marked(**settings):
    """Each split's text, with | wherever a document ends."""
    texts = [split.read() for split in split_texts(DataSettings(**settings)).values()]
    return ["".join(text + "|" * ends for text, ends in each.documents()) for each in texts]


@pytest.mark.parametrize("split_by", ["contiguous", "document", "line", "sentence"])
@pytest.mark.parametrize("path", ["a.jsonl", "folder"])
def test_each_record_or_file_ends_a_document_however_the_text_is_split(path, split_by):
    write_records("a.jsonl", RECORDS)
    Path("folder").mkdir()
    for index, record in enumerate(["", *RECORDS]):
        Path(f"folder/{index:02}.txt").write_text(record)
    found = marked(path=path, split_by=split_by, split=[0.5, 0.27, 0.23])
    assert all("|" in each for each in found)
    assert [each.replace("|", "").replace("$\n", "$\n|") for each in found] == found


def test_a_plain_file_has_documents_only_where_the_settings_say():
    Path("a.txt").write_text("a\n\nb--\nc--\n")
    Path("b.txt").write_text("d\n")
    files = {"path": "a.txt", "validation": "b.txt", "end_token": True}
    assert marked(**files) == ["a\n\nb--\nc--\n", "d\n"]
    assert marked(**files, split_by="document") == ["a\n\n|b--\nc--\n|", "d\n|"]
    assert marked(**files, split_by="document", separator="--\n")[0] == "a\n\nb--\n|c--\n|"
    assert sorted(marked(**files, shuffle=True)[0].split("|")) == [
        "",
        "\n",
        "a\n",
        "b--\n",
        "c--\n",
    ]


@pytest.fixture(scope="module")
def tokenizer(gpt2_folder):
    """A fine-tuned GPT-2's tokenizer. Its start token and end token are both 0."""
    return load_tokenizer(str(gpt2_folder), with_start_token=True)


def test_the_end_token_follows_each_record_and_changes_no_split(tokenizer):
    write_records("a.jsonl", RECORDS)
    data = {"path": "a.jsonl", "validation": "b.jsonl"}
    write_records("b.jsonl", RECORDS[:3])
    corpus = prepare(DataSettings(**data, end_token=True), tokenizer)
    assert corpus.train.tolist() == [i for e in RECORDS for i in [*tokenizer.encode(e), 0]]
    plain = prepare(DataSettings(**data), tokenizer)
    assert 0 not in plain.train
    assert plain.splits == corpus.splits
    text = corpus.splits["validation"].read()
    assert corpus.tokenizer.encode(text).tolist() == corpus.validation.tolist()
    lengths = corpus.tokenizer.byte_lengths(text, corpus.validation)
    assert (lengths.sum(), lengths[corpus.validation == 0].tolist()) == (
        len(text.encode()),
        [0] * 3,
    )
    assert corpus.tokenizer.is_lossless(text, corpus.validation)


def test_two_sources_with_one_text_and_other_documents_get_their_own_tokens(tokenizer):
    write_records("b.jsonl", ["c"])
    for records in (["a\nb"], ["a", "b"]):
        write_records("a.jsonl", records)
        corpus = prepare(
            DataSettings(path="a.jsonl", validation="b.jsonl", end_token=True), tokenizer
        )
        assert np.count_nonzero(corpus.train == 0) == len(records)


def test_a_document_that_ends_in_its_own_end_token_gets_no_second(tokenizer):
    closing = tokenizer.with_conventions(closes_documents=True, special_tokens=True)
    text = DocumentText("a<|endoftext|>\nb\n\nc", [15, 17, 18])
    assert closing.decode(closing.encode(text).tolist()) == "a<|endoftext|>\nb\n<|endoftext|>\nc"


def test_a_start_token_of_its_own_begins_each_later_document(tokenizer):
    backend = tokenizer.with_conventions(closes_documents=True).backend
    backend.add_special_tokens(["<s>"])
    closing = type(tokenizer)(backend).with_conventions(start_id=backend.token_to_id("<s>"))
    text = DocumentText("a\nb\n", [2, 4])
    ids = closing.encode(text)
    assert closing.decode(ids.tolist()) == "a\n<|endoftext|><s>b\n<|endoftext|>"
    assert closing.byte_lengths(text, ids).tolist() == [1, 1, 0, 0, 1, 1, 0]


def test_a_fine_tuned_model_learns_to_stop_and_gives_its_saved_result(cli, gpt2_folder):
    records = list(filter(None, prose(140).splitlines()))
    for name, part in [("a", records[:-10]), ("b", records[-10:-5]), ("c", records[-5:])]:
        write_records(f"{name}.jsonl", part)
    data = ["data=custom", "data.path=a.jsonl", "data.validation=b.jsonl", "data.test=c.jsonl"]
    steps = ["trainer.max_steps=30", "optimizer.lr=0.02", "sample_tokens=0"]
    result = cli("train", f"init_from=hf:{gpt2_folder}", *data, *steps, "out=run")
    assert result.code == 0, result.err
    model = load_model("run")
    prompt = torch.tensor([[0, *model.tokenizer.encode(records[-1] + "\n")[-31:].tolist()]])
    assert model.network.net.model(prompt).logits[0, -1].softmax(-1)[0] > 0.2
    assert model.tokenizer.end_ids == {0}

    saved = Run("run").summary()["validation"]
    assert saved["tokens"] == sum(
        len(model.tokenizer.encode(e + "\n")) + 1 for e in records[-10:-5]
    )
    assert saved["bits_per_byte"] is not None
    assert saved["protocol"]["end_token"]
    test = cli("eval", "run", "--split", "test", "--json").json()
    assert test["tokens"] == sum(len(model.tokenizer.encode(e + "\n")) + 1 for e in records[-5:])
    from_file = cli("eval", "run", "--text", "b.jsonl", "--json").json()
    Path("b.jsonl").unlink()
    for found in (from_file, cli("eval", "run", "--json").json()):
        assert (found["tokens"], found["nats"]) == (saved["tokens"], pytest.approx(saved["nats"]))


@pytest.mark.parametrize("split", ["validation", "test"])
def test_the_documents_of_a_runs_own_split_are_its_records(cli, train, split):
    records = ["one two\n\nthree", "four five", "six"]
    write_records("a.jsonl", records)
    train("data.validation=a.jsonl", "data.test=a.jsonl", "out=run", model="ngram")
    rows = cli("score", "run", "a.jsonl", "--per", "document").rows()
    per_document = ["eval", "run", "--split", split, "--per", "document", "--json"]
    result = cli(*per_document)
    assert len(rows) == len(records)
    assert result.json()["nats"] == pytest.approx(sum(row["nats"] for row in rows))
    assert "one document" not in result.err
    assert "one document" in cli(*per_document, "--separator", "never").err
    Path("a.jsonl").unlink()
    assert ("end at blank lines" in cli(*per_document).err) == (split == "validation")


def test_a_shuffled_run_closes_each_line_of_another_text_too(cli, gpt2_folder):
    lines = list(filter(None, prose(40).splitlines()))
    Path("a.txt").write_text("\n".join(lines[4:]))
    Path("b.txt").write_text("\n".join(lines[:4]))
    data = ["data=custom", "data.path=a.txt", "data.validation=b.txt", "data.shuffle=true"]
    steps = ["trainer.max_steps=1", "sample_tokens=0"]
    assert cli("train", f"init_from=hf:{gpt2_folder}", *data, *steps, "out=run").code == 0
    encode = load_model("run").tokenizer.encode
    found = cli("eval", "run", "--text", "b.txt", "--json").json()["tokens"]
    assert found == sum(len(encode(line + "\n")) + 1 for line in lines[:4])
    assert found == Run("run").summary()["validation"]["tokens"]
