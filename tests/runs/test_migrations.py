"""A stored record is upgraded as it is read, and stays the same when the run is written to."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, snapshot

from heldout.runs import identity
from heldout.runs.folder import Run
from heldout.runs.migrations.record import upgrade_fingerprint, upgrade_record

RELEASED = ROOT / "tests/released"
LAST = RELEASED / "v2-2e8557a"


def stored_meta(folder):
    return json.loads((folder / "meta.json").read_bytes())


def test_costs_and_results_keep_their_keys_and_values():
    folders = [each.parent for each in RELEASED.rglob("meta.json")]
    assert len(folders) > 50
    for folder in folders:
        stored, now = stored_meta(folder), Run(folder).record.model_dump()
        for key in {"status", "splits", "members", "seconds", "choices"} & stored.keys():
            assert now[key] == stored[key], (folder, key)
        for key in {"cost", "own_cost", "parameters", "start"} & stored["training"].keys():
            assert now["training"][key] == stored["training"][key], (folder, key)
        for key in stored.get("continuation", {}).keys() - {"batch_seed"}:
            assert now["continuation"][key] == stored["continuation"][key], (folder, key)


@pytest.mark.parametrize("name", ["timed", "timed-mixture", "weights-only", "mixed", "own-trainer"])
@pytest.mark.parametrize("rewritten", ["record", "config"])
def test_a_folder_with_files_of_two_versions_reads_the_same(name, rewritten):
    run = Run(shutil.copytree(LAST / name, name))
    files, before = snapshot(name), (run.record.model_dump(), run.config())
    assert snapshot(name) == files
    if rewritten == "record":
        run.write_record(run.record)
    else:
        run.write_config(run.config())
    assert snapshot(name) != files
    assert (run.record.model_dump(), run.config()) == before


@pytest.mark.parametrize("content", ["", "model: [", "model: {}\nbudget: 3"])
def test_a_damaged_config_that_the_record_needs_is_refused(cli, content):
    Path(shutil.copytree(LAST / "lstm", "run"), "config.yaml").write_text(content)
    assert cli("compare", "run", LAST / "lstm").refused("damaged")


def test_only_the_unedited_last_release_counts_as_training_version_1():
    meta = stored_meta(LAST / "own-mlp")
    hashes = meta["training"]["code_files"]
    upgraded = upgrade_record(meta, {})["training"]
    assert upgraded["code_files"] == {"heldout": "1", "gated_mlp": hashes["gated_mlp"]}

    hashes["heldout.training.optim.muon"] = "0123abcd"
    assert upgrade_record(meta, {})["training"] == meta["training"]
    earlier = RELEASED / "v2/lstm"
    assert Run(earlier).record.training.code == stored_meta(earlier)["training"]["code"]


def test_a_checkpoints_code_hashes_are_upgraded_as_its_runs_are():
    run, stored = Run(LAST / "own-mlp"), stored_meta(LAST / "own-mlp")["training"]
    fingerprint = {f"code.{name}": each for name, each in stored["code_files"].items()}
    fingerprint |= {"code": stored["code"], "model._target_": "heldout.Transformer"}
    upgraded = upgrade_fingerprint(fingerprint)
    now = identity.training_fingerprint(run.config(), run.record.training.code_files, {})
    assert {key: each for key, each in upgraded.items() if key.startswith("code")} == {
        key: each for key, each in now.items() if key.startswith("code")
    }


def test_a_mixture_that_did_not_record_its_nets_still_shows_them():
    mixed, net = (Run(RELEASED / "v2" / name) for name in ("mixed", "lstm"))
    assert mixed.record.training.net_weights is None
    assert identity.net_weight_hashes(mixed) == [net.weights_sha256()[:12]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own-mlp", "continued", "weighted", "mixture", "timed-mixture"])
def test_a_new_seed_of_a_stored_experiment_pools_with_it(cli, name):
    shutil.copytree(LAST, ".", ignore=shutil.ignore_patterns("*study"), dirs_exist_ok=True)
    for config in Path().rglob("config.yaml"):  # the release had saved absolute paths
        config.write_text(config.read_text().replace("./", f"{Path.cwd().as_posix()}/"))
    source = ["--config-path", Path(name).absolute(), "--config-name", "config"]
    result = cli("train", *source, "seed=5", "resume=false", "out=new")
    sys.modules.pop("gated_mlp", None)
    assert result.code == 0, result.err
    stored, new = (identity.compared_settings(Run(each)) for each in (name, "new"))
    assert identity.changes(stored, new) == {"seed": [0, 5]}
    assert len(cli("compare", name, "new", "--json").json()["runs"]) == 1
