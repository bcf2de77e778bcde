"""Each stored config.yaml becomes a whole, current config, and what it held of outputs is kept."""

import copy

import pytest
import yaml
from support import ROOT

from heldout.config import Config
from heldout.runs.migrations.config import plan_outputs, upgrade_config
from heldout.support import schema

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
