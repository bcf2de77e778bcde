import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from support import finish, prose

import heldout
from heldout.analysis.export import arpa
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

ODD = "the old cat , naïve\t<s> </s> <unk> zebra\n\n a fox <|start|>\n"

# It runs where heldout cannot be imported.
USER = """
import json, sys, torch, transformers
sys.modules["heldout"] = None
torch.set_grad_enabled(False)
text, results = sys.argv[1], {}
for folder in sys.argv[2:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
    log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    prompts = tokenizer(["the", "the old cat sees a"], padding=True, return_tensors="pt")
    for beams in (2, 1):
        drawn = [
            model.generate(**prompts, max_new_tokens=9, num_beams=beams, use_cache=each)
            for each in (True, False)
        ]
        assert torch.equal(*drawn), (folder, beams)
    results[folder] = log_probs[:, 0].tolist(), drawn[0][0, -9:].tolist()
json.dump(results, open("results.json", "w"))
"""


@pytest.mark.slow
def test_transformers_gives_our_figures_and_our_text(train, cli, gpt2_folder):
    pytest.importorskip("transformers")
    pretrained = ["tokenizer=pretrained", f"tokenizer.name={gpt2_folder}", "model.head.tied=true"]
    recipes = [("transformer", ["tokenizer=char"]), ("lstm", ["tokenizer=word"])]
    recipes += [("transformer", pretrained), ("lstm", ["tokenizer=bpe", "model.head.tied=true"])]
    for index, (net, settings) in enumerate(recipes):
        train(*settings, "model.head.cutoffs=[9,20]", f"out=run{index}", model=net)
        assert (
            cli("export", f"run{index}", "--format", "transformers", "--out", f"e{index}").code == 0
        )
    text = ODD + prose(3)
    finish([sys.executable, "-c", USER, text, *(f"e{n}" for n in range(len(recipes)))])
    for folder, (log_probs, drawn) in json.loads(Path("results.json").read_text()).items():
        model = load_model(folder.replace("e", "run"))
        np.testing.assert_allclose(log_probs, score_text(model, text).log_probs, atol=1e-4)
        ids = model.tokenizer.encode("the").tolist()
        for token in drawn:
            assert token == model.next_log_probs(ids, None)[0].argmax()
            ids.append(token)
        again = heldout.load(f"hf:{folder}", trust_code=True).score(prose(1) + "zebra")[0]
        ours = heldout.Model(model).score(prose(1) + "zebra")[0]
        assert (again["nats"], again["unknown_tokens"]) == (
            pytest.approx(ours["nats"], rel=1e-5),
            ours["unknown_tokens"],
        )
        card = Path(folder, "README.md").read_text()
        assert f"stride {model.stride}" in card
        assert "prose" not in card
        assert "sparrow" not in card


def backed_off(path, sentences):
    """The total log10 probability, by the format's definition."""
    head, *sections, end = Path(path).read_text("utf-8").split("\n\n")
    entries = [[line.split("\t") for line in each.split("\n")[1:]] for each in sections]
    assert head.split("\n") == [
        "\\data\\",
        *(f"ngram {n}={len(e)}" for n, e in enumerate(entries, 1)),
    ]
    assert (end, {len(row) for row in entries[-1]}) == ("\\end\\\n", {2})
    table = {tuple(r[1].split()): (float(r[0]), float([*r, 0][2])) for e in entries for r in e}
    assert len(table) == sum(map(len, entries))
    assert all(key[:-1] in table for key in table if len(key) > 1)

    def log_prob(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], (0, 0))[1] + log_prob(ngram[1:])

    padded = [("<s>", *each) for each in sentences]
    return sum(log_prob(e[: n + 1][-len(entries) :]) for e in padded for n in range(1, len(e)))


@pytest.mark.parametrize(("kind", "order"), [("word", 2), ("word", 4), ("char", 5), ("bpe", 3)])
def test_an_arpa_file_gives_our_figure(train, cli, kind, order):
    Path("a.txt").write_text(ODD.replace("zebra", "") + prose(200), "utf-8")
    train("data.path=a.txt", f"tokenizer={kind}", f"model.order={order}", "out=run", model="ngram")
    assert cli("export", "run", "--format", "arpa", "--out", "a.arpa").code == 0
    text, tokenizer = prose(9, seed=5) + ODD, load_model("run").tokenizer
    if kind == "word":
        spelled = (
            text.replace("<s>", "<0x3C>s>").replace("</s>", "<0x3C>/s>").replace("zebra", "<unk>")
        )
        sentences = [[*line.split(), "</s>"] for line in spelled.splitlines()]
    else:
        names = arpa._spellings(tokenizer)
        assert names[tokenizer.encode(" ")[0]] == "<0x20>"
        sentences = [[names[token] for token in tokenizer.encode(text)]]
    nats = -backed_off("a.arpa", sentences) * math.log(10)
    assert nats == pytest.approx(heldout.load("run").evaluate(text)["nats"], rel=1e-6)


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_left(train, cli, trained, mixed):
    def export(run, format="arpa", out="out"):
        return cli("export", run, "--format", format, "--out", out)

    assert export(mixed).refused("mixture")
    assert export(trained["lstm"]).refused("--format transformers")
    assert export(trained["ngram"], "transformers").refused("--format arpa")
    train("model.smoothing=add-k", "out=run", model="ngram")
    assert export("run").refused("kneser-ney")
    Path("mine").write_text("mine")
    assert export(trained["ngram"], out="mine").refused("overwrites nothing")
    assert sorted(each.name for each in Path().iterdir()) == ["mine", "run"]
    assert Path("mine").read_text() == "mine"
