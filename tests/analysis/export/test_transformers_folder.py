import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import finish, prose

import heldout
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

ODD_TEXT = "the old cat , naïve\t<s> </s> <unk> zebra\n\n a fox <|start|>\n"

SCRIPT_WITHOUT_HELDOUT = """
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
    generated = model.generate(**prompts, max_new_tokens=9)
    results[folder] = log_probs[:, 0].tolist(), generated[0, -9:].tolist()
json.dump(results, open("results.json", "w"))
"""


@pytest.mark.slow
def test_transformers_gives_the_runs_log_probs_and_text_without_heldout(
    train, cli, gpt2_folder, text_file
):
    pytest.importorskip("transformers")
    pretrained = ["tokenizer=pretrained", f"tokenizer.name={gpt2_folder}", "model.head.tied=true"]
    recipes = [("transformer", ["tokenizer=char"]), ("lstm", ["tokenizer=word"])]
    recipes += [("transformer", pretrained), ("lstm", ["tokenizer=bpe", "model.head.tied=true"])]
    for index, (net, settings) in enumerate(recipes):
        train(*settings, "model.head.cutoffs=[9,20]", f"out=run{index}", model=net)
    tiny = ["data=custom", f"data.path={text_file}", "model.width=16", "model.heads=2"]
    tiny += ["model.context=16", "model.kv_heads=1", "budget.steps=12", "sample_tokens=0"]
    tiny += ["model.qk_norm=true"]  # which takes them outside transformers' own classes
    for index, net in enumerate(["llama", "gpt2"], len(recipes)):
        assert cli("train", f"model={net}", *tiny, f"out=run{index}").code == 0
    folders = [f"e{index}" for index in range(len(recipes) + 2)]
    for folder in folders:
        run = folder.replace("e", "run")
        assert cli("export", run, "--format", "transformers", "--out", folder).code == 0
    text = ODD_TEXT + prose(3)
    finish([sys.executable, "-c", SCRIPT_WITHOUT_HELDOUT, text, *folders])
    for folder, (log_probs, generated) in json.loads(Path("results.json").read_text()).items():
        model = load_model(folder.replace("e", "run"))
        np.testing.assert_allclose(log_probs, score_text(model, text).log_probs, atol=1e-4)
        ids = model.tokenizer.encode("the").tolist()
        for token in generated:
            assert token == model.next_log_probs(np.array([ids]), None)[0].argmax()
            ids.append(token)
        again = heldout.load(f"hf:{folder}", trust_code=True).score(prose(1) + "zebra")[0]
        ours = heldout.Model(model).score(prose(1) + "zebra")[0]
        assert (again["nats"], again["unknown_tokens"]) == (
            pytest.approx(ours["nats"], rel=1e-5),
            ours["unknown_tokens"],
        )
        assert load_model(f"hf:{folder}", trust_code=True).window == model.window
        card = Path(folder, "README.md").read_text()
        assert f"stride {model.stride}" in card
        assert "prose" not in card
        assert "sparrow" not in card


@pytest.mark.parametrize("special", [False, True])
def test_the_tokenizer_reads_markers_as_the_run_did(train, cli, gpt2_folder, special):
    transformers = pytest.importorskip("transformers")
    tokenizer = ["tokenizer=pretrained", f"tokenizer.name={gpt2_folder}/tokenizer.json"]
    train(*tokenizer, f"data.special_tokens={special}", "budget.steps=1", "out=run")
    assert cli("export", "run", "--format", "transformers", "--out", "out").code == 0
    ids = transformers.PreTrainedTokenizerFast.from_pretrained("out")("a<|endoftext|>").input_ids
    assert ids == load_model("run").tokenizer.encode("a<|endoftext|>").tolist()
    assert (len(ids) == 2) == special
