import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from support import CASES, ROOT

import heldout
from heldout.runs.loading import load_model
from heldout.scoring.scorer import choose_window, score_sequences


@pytest.fixture(scope="module")
def models(trained, mixed, gpt2_folder, text_file, tmp_path_factory):
    names = {**trained, "mixture": mixed, "hf": f"hf:{gpt2_folder}"}
    for kind in ("word", "bpe"):
        out = tmp_path_factory.mktemp(kind) / "run"
        settings = ["model=ngram", f"tokenizer={kind}", f"out={out}"]
        names[kind] = heldout.train("data=custom", f"data.path={text_file}", *settings)
    return names


KINDS = ["transformer", "lstm", "ngram", "mixture", "hf", "word", "bpe"]


def bits(model, text, **options):
    return model.score([text], newline=False, **options)[0]["bits"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_word_costs_what_it_adds_to_the_text_before_it(cli, models, kind):
    model, words = heldout.load(models[kind]), ["the", " naïve", " cat,", " 😀", " sees."]
    Path("a.txt").write_text("".join(words), "utf-8")
    rows = cli("score", models[kind], "a.txt", "--per", "word", "--no-newline").rows()
    assert [(row["word"], row["text"]) for row in rows] == list(enumerate(map(str.strip, words), 1))
    for index, row in enumerate(rows):
        before, word = "".join(words[:index]), words[index]
        added = bits(model, before + word) - bits(model, before)
        assert row["bits"] == pytest.approx(added, abs=1e-3)
        assert bits(model, word, prefix=before) == pytest.approx(added, abs=1e-3)
    *own, end = model.score_words("".join(words))
    assert (len(own), end["word"], end["text"]) == (5, None, "")
    assert bits(model, "") == 0
    total = model.score("".join(words))[0]["bits"]
    assert sum(row["bits"] for row in [*own, end]) == pytest.approx(total)


@pytest.mark.parametrize("kind", ["ngram", "hf", "word"])
def test_the_rows_of_a_group_are_one_running_text(cli, models, kind):
    model, table = heldout.load(models[kind]), CASES / "one-word-rows.tsv"
    assert cli("score", models[kind], table, "--per", "word").refused("--group")
    flags = ["--per", "word", "--group", "item", "--keep", "item,position"]
    rows = cli("score", models[kind], table, *flags).rows()
    stories = ["The old ferry crossed the lake.", "Nobody waved."]
    expected = [row for each in stories for row in model.score_words(each, newline=False)]
    assert [row["bits"] for row in rows] == pytest.approx([e["bits"] for e in expected], abs=1e-4)
    assert [(row["position"], row["text"]) for row in rows] == [
        (str(each["word"]), each["text"]) for each in expected
    ]


def test_groups_may_be_interleaved_and_have_rows_of_several_words_or_none(cli, models):
    model = heldout.load(models["bpe"])
    cells = ["a,1,the old", "b,1,a fox", "a,2,the", "a,1,", "a,1,naïve 😀 cat", "b,1, sees"]
    Path("a.csv").write_text("\n".join(["who,item,text", *cells]), "utf-8")

    def rows(**flags):
        return list(model.score_files("a.csv", group="who,item", **flags))

    pairs = [("", "the old"), ("", "a fox"), ("", "the"), ("the old", " naïve 😀 cat")]
    alone = [model.score(b, prefix=a, newline=False)[0] for a, b in [*pairs, ("a fox", " sees")]]
    assert [row["document"] for row in rows()] == [1, 2, 3, 4, 5, 6]
    for key in ("bits", "tokens", "perplexity", "bits_per_byte"):
        found = [row[key] for row in rows()]
        assert found.pop(3) is None
        assert found == pytest.approx([row[key] for row in alone])
    for per in ("word", "token"):
        sums = np.bincount(
            *zip(*((e["document"], e["bits"] or 0) for e in rows(per=per)), strict=True)
        )
        assert sums[[1, 2, 3, 5, 6]] == pytest.approx([row["bits"] for row in alone])
    shards = rows(shard="1/2") + rows(shard="2/2")
    assert sorted(shards, key=lambda row: row["document"]) == rows()
    Path("a.csv").write_text("item,text\n1,the\n,cat\n")
    assert cli("score", models["bpe"], "a.csv", "--group", "item").refused("record 2")


def test_the_columns_that_score_names_help_to_find_the_header_and_the_text(cli, models):
    def score(content, *flags):
        Path("a.csv").write_text(content, "utf-8")
        return cli("score", models["ngram"], "a.csv", "--per", "word", "--no-newline", *flags)

    def words(*arguments):
        return [row["text"] for row in score(*arguments).rows()]

    table = "who,form\nann,the\nbob,cat\n"
    assert words(table, "--group", "who") == ["the", "cat"]
    assert score(table, "--group", "who", "--keep", "all", "--csv").out.count('"form"') == 1
    sentences = ["the old king", "a fox"]
    rows = "".join(f"1,{each},{word}\n" for each in sentences for word in each.split())
    for name in "sentence", "text":
        assert words(f"item,{name},word\n{rows}", "--group", "item") == " ".join(sentences).split()
    assert score("item,word\n1,私たちは\n1,図書館で\n1,読みました\n").refused("--group")
    assert words(
        "item,text\n1,私たちは図書館で本を読みました。\n2,今日はとても天気がいいですね。\n"
    )


def test_a_separator_that_cuts_nothing_is_reported(cli, models):
    Path("a.txt").write_text("the cat\nEND\na fox\n")
    Path("a.csv").write_text("text\nthe cat END a fox\nthe king\n")
    for file in "a.txt", "a.csv":
        for separator in "END", "NOPE":
            found = cli("score", models["ngram"], file, "--per=document", "--separator", separator)
            assert ("--separator" in found.err) == (separator == "NOPE")


def bits_of_a_word_boundary(model, text, window, stride):
    """Scores the text with each token after it that begins with white space, or ends the text."""
    tokenizer, size = model.tokenizer, model.next_log_probs(np.array([[0]]), None)[0].size
    boundaries = [i for i in range(size) if tokenizer.decode([i])[:1].isspace()]
    sequences = [np.append(tokenizer.encode(text), i) for i in [*boundaries, *tokenizer.end_ids]]
    log_probs = score_sequences(model, sequences, *choose_window(model, window, stride))
    return -math.log2(sum(math.exp(each[-1]) for each in log_probs))


@pytest.mark.parametrize(
    ("kind", "window", "stride"),
    [
        *((kind, None, None) for kind in KINDS if kind != "word"),
        *(("transformer", 7, 3), ("lstm", 5, 5), ("mixture", 7, 3), ("hf", 4, 3)),
    ],
)
def test_a_trailing_space_is_charged_to_the_word_before(cli, models, kind, window, stride):
    words = ["the", " old", " naïve", " king", " sees", " a", " fox"]  # longer than the window
    Path("a.txt").write_text("".join(words), "utf-8")
    options = ["--per", "word", *["--window", window, "--stride", stride] * bool(window)]
    plain, corrected = (
        [row["bits"] for row in cli("score", models[kind], "a.txt", *options, *more).rows()]
        for more in ([], ["--trailing-space"])
    )
    model = load_model(models[kind])
    texts = ["".join(words[: index + 1]) for index in range(len(words))]
    boundaries = [bits_of_a_word_boundary(model, text, window, stride) for text in texts]
    expected = np.array(plain) + np.append(boundaries, 0) - np.append(0, boundaries)
    assert corrected == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", ["transformer", "hf"])
def test_a_trailing_space_with_a_prefix_and_with_no_newline(cli, models, kind):
    model, text = heldout.load(models[kind]), "the old cat"
    whole = [row["bits"] for row in model.score_words(text, trailing_space=True)]
    rows = model.score_words(" old cat", prefix="the", newline=False, trailing_space=True)
    assert [row["bits"] for row in rows] == pytest.approx(whole[1:3], abs=1e-4)
    Path("a.txt").write_text(text)
    rows = model.score_files("a.txt", per="word", newline=False, trailing_space=True)
    assert [row["bits"] for row in rows] == pytest.approx(whole[:3], abs=1e-4)
    options = ["--per", "word", "--no-newline", "--window", "all", "--trailing-space"]
    rows = cli("score", models[kind], "a.txt", *options).rows()
    assert [row["bits"] for row in rows] == pytest.approx(whole[:3], abs=1e-4)


def test_a_trailing_space_by_hand_where_a_word_cannot_end():
    for name in ("a.txt", "b.txt"):
        Path(name).write_text("a b\nab a\nac\n" * 10)
    data = [
        "data=custom",
        "data.path=a.txt",
        "data.validation=b.txt",
        "data.score_repeats=true",
        "sample_tokens=0",
    ]
    model = heldout.load(
        heldout.train(*data, "model=ngram", "model.order=2", "model.smoothing=mle")
    )
    # After "a" come a space, a newline, "b" and "c". After "b" comes only white space.
    rows = model.score_words("a b", trailing_space=True)
    assert [row["bits"] for row in rows] == pytest.approx([1, 1 + 1, 1], abs=1e-5)
    rows = model.score_words("ax b", trailing_space=True)
    assert [row["bits"] for row in rows[:2]] == [math.inf, math.inf]


def test_where_a_trailing_space_changes_nothing_or_is_refused(cli, models):
    model = heldout.load(models["word"])
    assert model.score_words("the cat", trailing_space=True) == model.score_words("the cat")
    Path("a.txt").write_text("the\u3000cat", "utf-8")
    command = ["score", models["bpe"], "a.txt", "--trailing-space"]
    assert cli(*command).refused("--per word")
    assert cli(*command, "--per", "word", "--adapt").refused("--adapt")
    assert cli(*command, "--per", "word").refused("white space '\\u3000'")


def test_prefixes_from_a_column_and_a_token_across_the_join(cli, models):
    Path("a.csv").write_text('before,target\nthe old," cat"\nthe old ca,t\n')
    result = cli("score", models["bpe"], "a.csv", "--prefix-column", "before", "--no-newline")
    first, second = result.rows()
    assert (first["text"], second["text"], first["bits"]) == (" cat", "t", second["bits"])
    assert re.search("warning: A token straddles.*' ca'", result.err)
    Path("a.txt").write_text(" cat")
    alone = cli("score", models["bpe"], "a.txt", "--prefix", "the old", "--no-newline")
    assert (alone.rows()[0]["bits"], alone.err) == (first["bits"], "")


@pytest.mark.parametrize("kind", KINDS)
def test_next_gives_the_distribution_that_score_uses(cli, models, kind):
    model = heldout.load(models[kind])
    result = cli("next", models[kind], "--prompt", "the old", "--top", 10**6, "--json").json()
    probabilities = [token["probability"] for token in result["tokens"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=1e-5)
    assert result["entropy_bits"] == pytest.approx(-sum(p * math.log2(p) for p in probabilities))
    [token, *_] = model.score_tokens(" cat", prefix="the old")
    [found] = [each for each in result["tokens"] if each["text"] == token["text"]]
    assert -math.log2(found["probability"]) == pytest.approx(token["bits"], abs=1e-4)
    assert model.next("the old", top=3)["tokens"] == result["tokens"][:3]


def test_next_on_a_terminal(cli, trained):
    shown = cli("next", trained["ngram"], "--prompt", "the [b]\x1b cat", "--top", 2).out
    assert re.search(r"(?s)the \[b\]\\x1b cat____.*1 +␣ +\d+\.\d%.*█.*all others.*Entropy", shown)


def test_the_recipe_counts_minimal_pairs(trained, capsys):
    pairs = [("the old cat sees", "the cat old sees")] * 2 + [("a fox red .", "a red fox .")]
    records = [json.dumps({"sentence_good": a, "sentence_bad": b}) + "\n" for a, b in pairs]
    Path("pairs.jsonl").write_text("".join(records))
    guide = (ROOT / "docs/scoring.md").read_text("utf-8").split("### Minimal pairs")[1]
    recipe = re.search(r"```python\n(.*?)```", guide, re.S)
    exec(recipe[1].replace("hf:distilbert/distilgpt2", str(trained["ngram"])), {})
    assert capsys.readouterr().out == "2 of 3\n"


@pytest.mark.pretrained("distilbert/distilgpt2")
def test_distilgpt2_gives_the_surprisals_of_transformers_and_minicons(downloaded):
    model = heldout.load(f"hf:{downloaded}")
    rows = model.score_words("The horse raced past the barn fell.", newline=False)
    expected = [6.558, 12.878, 11.416, 5.598, 1.680, 8.363, 22.808]
    assert [row["bits"] for row in rows] == pytest.approx(expected, abs=0.01)
    cells = [f"1,{row['text']}" for row in rows]
    Path("a.csv").write_text("\n".join(["item,word", *cells]))
    rows = model.score_files("a.csv", per="word", group="item")
    assert [row["bits"] for row in rows] == pytest.approx(expected, abs=0.01)
    rows = model.score([" are", " is"], prefix="The keys to the cabinet", newline=False)
    assert [row["bits"] for row in rows] == pytest.approx([1.592, 5.820], abs=0.01)
    assert model.next("The keys to the cabinet")["entropy_bits"] == pytest.approx(5.8905, abs=1e-3)
    text = "While the boy ate the soup went cold"
    for trailing_space, expected in [(False, [7.83, 14.52]), (True, [8.67, 13.70])]:
        rows = model.score_words(text, newline=False, trailing_space=trailing_space)
        assert [row["bits"] for row in rows[5:7]] == pytest.approx(expected, abs=0.01)
