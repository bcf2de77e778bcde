"""Each stored config.yaml becomes a whole, current config, and what it held of outputs is kept."""

import copy
import json

import pytest
import yaml
from data.data_support import read_splits, write_files
from support import ROOT, prose

from heldout.config import Config
from heldout.runs.migrations.config import plan_outputs, upgrade_config, upgrade_data_section
from heldout.support import schema
from heldout.support.files import sha256

STORED = {
    str(path.parent.relative_to(ROOT / "tests/released")): yaml.safe_load(path.read_bytes())
    for path in sorted(ROOT.glob("tests/released/**/config.yaml"))
}


def test_upgrading_is_pure_and_leaves_a_net_nothing_to_choose():
    nets = 0
    for name, stored in STORED.items():
        before, upgraded = copy.deepcopy(stored), upgrade_config(stored)
        assert stored == before
        assert upgrade_config(upgraded) == upgraded
        assert plan_outputs(upgraded, {}) == {}
        if "budget" in stored and (config := schema.build(Config, upgraded)).model_kind == "neural":
            assert config.open_keys() == [], name
            nets += 1
    assert nets > 40


@pytest.mark.parametrize("release", ["v2", "v2-2e8557a"])
def test_the_outputs_leave_the_settings_for_the_record(release):
    timed, mixture = STORED[f"{release}/timed"], STORED[f"{release}/timed-mixture"]
    assert plan_outputs(timed, {})["ends"] == timed["budget"]["ends"]
    assert upgrade_config(timed)["budget"].keys() == {"epochs", "steps", "minutes"}
    members, plans = mixture["model"]["members"], plan_outputs(mixture, {})["member_plans"]
    assert [each["ends"] for each in plans] == [each["budget.ends"] for each in members]
    assert "members" not in upgrade_config(mixture)["model"]


def test_a_default_counts_as_auto_unless_it_was_typed():
    stored = STORED["v2/lstm"]
    assert "optimizer.lr" in plan_outputs(stored, {})["auto"]
    assert "optimizer.lr" not in plan_outputs(stored, {"kept": ["optimizer.lr"]})["auto"]
    assert "model.width" not in plan_outputs(stored, {})["auto"]


def write_corpus():
    """Long and short files, a table, and names whose order and meaning have since changed."""
    files = {f"d/day{i}.txt": prose(i * i * 3, seed=i).replace("fox", "föx") for i in range(1, 13)}
    files |= {f"d/short/{i}.txt": prose(2, seed=i) for i in range(80)}
    files["d/rows.jsonl"] = "".join(json.dumps({"text": prose(3, i)}) + "\n" for i in range(50))
    files |= {f"s/{name}.txt": prose(200, name) for name in ("train", "valid", "test")}
    write_files(files | {"marked.txt": prose(90).replace("fox .\n", "fox .<|endoftext|>\n")})


# Each hash is of the texts and the documents' ends that the release 2e8557a gave.
STORED_SPLITS = [
    ({"path": "d"}, "9753f7a0"),
    ({"path": "d", "split": [0.8, 0.1, 0.1]}, "c716a140"),
    ({"path": "d", "split_by": "contiguous"}, "6005aa6e"),
    ({"path": "d", "split_by": "sentence"}, "d9a10b5c"),
    ({"path": "d", "shuffle": True}, "5ab7aa5e"),
    ({"path": "s/*.txt"}, "980afa93"),
    ({"path": "s", "validation": "s/valid.txt"}, "97f7b517"),
    ({"path": "marked.txt", "split_by": "document"}, "0d5416a9"),
]


@pytest.mark.parametrize(("keys", "expected"), STORED_SPLITS)
def test_a_stored_run_keeps_its_split(keys, expected, monkeypatch):
    monkeypatch.setattr("heldout.data.settings.MAX_VALIDATION_BYTES", 8000)
    write_corpus()
    splits = read_splits(**upgrade_data_section({"name": "custom", **keys}))
    assert sha256(repr([(e, e.ends) for e in splits.values()]).encode())[:8] == expected


def test_the_rules_of_today_give_the_split_that_they_always_gave():
    """If this fails, stored runs can no longer rebuild their splits. Add a `split_version`."""
    write_corpus()
    splits = [read_splits(path=each, split=[0.8, 0.1, 0.1]) for each in ("d", "s/train.txt")]
    assert sha256(repr(splits).encode())[:8] == "01b488c8"


def test_a_stored_ngram_model_still_counts_each_source_once():
    stored = STORED["v2-2e8557a/ngram"] | {"data": STORED["v2-2e8557a/weighted"]["data"]}
    assert any(each.get("weight") for each in stored["data"]["sources"].values())
    assert schema.build(Config, upgrade_config(stored)).data.weights == {}
