"""`--baseline`, `--by`, `--min-effect` and `--require`, on runs whose losses are known."""

import math
import statistics

import pytest

import heldout

DEEP, WIDE = {"model.layers": 2}, {"model.mlp_ratio": 8}
BASELINE = ("--baseline", "model.layers=1")
TINY = 1e-5  # without any noise, seeds with equal losses would be taken for copies
T_2_DEGREES = {1: 4.303, 2: 6.205, 3: 7.649}  # Dunn's table, by the number of comparisons


def by_name(result):
    return {each["a"]: each for each in result["differences"]}


def margin(difference):
    return difference["ci95"][1] - difference["difference"]


def test_each_difference_is_that_row_minus_the_baseline(cli, make_seeds):
    make_seeds("s/base", [2.0, 2.001, 2.002])
    make_seeds("s/deep", [1.9, 1.902, 1.901], DEEP)
    make_seeds("s/wide", [2.1, 2.102, 2.101], WIDE)
    result = cli("compare", "s", "--baseline", "s/base1", "--json").json()
    assert [row["name"] for row in result["runs"]] == ["s/deep0", "s/base0", "s/wide0"]
    assert result["baseline"] == "s/base0"
    assert [(d["a"], d["b"], d["difference"], d["verdict"]) for d in result["differences"]] == [
        ("s/deep0", "s/base0", pytest.approx(-0.1), "better"),
        ("s/wide0", "s/base0", pytest.approx(0.1), "worse"),
    ]
    assert heldout.compare("s", baseline="model.layers=1 model.mlp_ratio=3.0") == result
    assert cli("compare", "s", *BASELINE).refused("fits 2 rows", "s/wide0", "--best-of")
    assert cli("compare", "s", "--baseline", "model.layers=7").refused("fits 0 rows", "layers=2")
    assert cli("compare", "s", "--baseline", "layers=1").refused("model.layers")
    assert cli("compare", "s", "--baseline", "seed=1").refused("seeds are averaged")
    assert cli("compare", "s", "--baseline", "nowhere").refused("neither one of these runs")
    outside = cli("compare", "s/deep0", "--baseline", "s/base0", "--json").json()
    assert by_name(outside)["s/deep0"]["verdict"] == "better (one seed)"


def test_shared_seeds_give_the_paired_t_interval(cli, make_seeds):
    """Without noise from token to token, only the seeds vary, and a textbook has the interval."""
    base, deep = [2.0, 2.2, 2.4], [1.95, 2.16, 2.34]
    make_seeds("s/base", base, noise=TINY)
    make_seeds("s/deep", deep, DEEP, noise=TINY)
    [paired] = cli("compare", "s", *BASELINE, "--json").json()["differences"]
    error = statistics.stdev(a - b for a, b in zip(deep, base, strict=True)) / math.sqrt(3)
    assert (paired["paired_seeds"], paired["verdict"]) == (True, "better")
    assert margin(paired) == pytest.approx(T_2_DEGREES[1] * error, rel=1e-3)

    [unpaired] = cli("compare", "s", "--json").json()["differences"]
    error = math.sqrt((statistics.variance(base) + statistics.variance(deep)) / 3)
    assert (unpaired["paired_seeds"], unpaired["verdict"]) == (False, "no clear difference")
    assert margin(unpaired) == pytest.approx(2.776 * error, rel=1e-3)  # Welch, with 4 degrees

    shuffled = ["s/deep2", "s/deep0", "s/deep1", "s/base0", "s/base1", "s/base2"]
    [same] = cli("compare", *shuffled, *BASELINE, "--json").json()["differences"]
    assert same["ci95"] == pytest.approx(paired["ci95"])


@pytest.mark.parametrize(("settings", "seeds"), [({}, [0, 3]), ({"batch_size": 7}, [0, 1])])
def test_other_seeds_or_other_batches_are_not_paired(cli, make_seeds, settings, seeds):
    make_seeds("s/base", [2.0, 2.2])
    make_seeds("s/deep", [1.9, 2.1], DEEP | settings, seeds)
    assert not cli("compare", "s", *BASELINE, "--json").json()["differences"][0]["paired_seeds"]


def test_the_correction_counts_only_the_comparisons_made(cli, make_seeds):
    make_seeds("s/base", [2.0, 2.0, 2.0], noise=TINY)
    for layers in (2, 3, 4):
        make_seeds(f"s/{layers}-", [1.9, 1.91, 1.92], {"model.layers": layers}, noise=TINY)
    result = cli("compare", "s", *BASELINE, "--json").json()
    expected = T_2_DEGREES[3] * 0.01 / math.sqrt(3)
    assert [margin(d) for d in result["differences"]] == pytest.approx([expected] * 3, rel=1e-3)
    assert "across 3 comparisons" in " ".join(result["notes"])
    assert "across 6 comparisons" in cli("compare", "s").out


def test_by_gives_a_comparison_for_each_value_and_corrects_across_them(cli, make_seeds):
    for width, gain in [(16, 0.1), (32, -0.1)]:
        make_seeds(f"s/base{width}-", [2.0] * 3, {"model.width": width}, noise=TINY)
        losses = [2 - gain + each for each in (-0.01, 0, 0.01)]
        make_seeds(f"s/deep{width}-", losses, DEEP | {"model.width": width}, noise=TINY)
    # A run names its counterpart at every other width too.
    for baseline in ("model.layers=1", "s/base16-0"):
        groups = heldout.compare("s", baseline=baseline, by="model.width")["groups"]
        assert [each["by"] for each in groups] == [{"model.width": 16}, {"model.width": 32}]
        differences = [each["differences"][0] for each in groups]
        assert [each["verdict"] for each in differences] == ["better", "worse"]
        expected = T_2_DEGREES[2] * 0.01 / math.sqrt(3)
        assert list(map(margin, differences)) == pytest.approx([expected] * 2, rel=1e-3)
    failed = cli("compare", "s", *BASELINE, "--by", "model.width", "--require", "better")
    assert failed.code == 1
    assert "s/deep32-0 with model.width=32: worse" in failed.err
    assert "deep16" not in failed.err
    assert cli("compare", "s", "--by", "model.widht").refused("model.width")


def test_a_sweep_over_two_texts_gives_a_comparison_for_each(cli, make_run):
    for text, gain in [("law", 0.1), ("code", 0.3)]:
        make_run(f"s/{text}-base", 2.0, text=text)
        make_run(f"s/{text}-deep", 2.0 - gain, DEEP, text=text)
    for flags, sign in [((), 1), (BASELINE, -1), (("--baseline", "s/law-base"), -1)]:
        groups = cli("compare", "s", *flags, "--json").json()["groups"]
        found = {g["by"]["data.path"]: sign * g["differences"][0]["difference"] for g in groups}
        assert found == pytest.approx({"/law.txt": 0.1, "/code.txt": 0.3})
    three = "s/law-base", "s/law-deep", "s/code-base"
    assert cli("compare", *three).refused("different texts", "--by data.path")
    assert len(cli("compare", *three, "--by", "data.path", "--json").json()["groups"]) == 2


def test_min_effect_and_require(cli, make_seeds):
    def code(*flags):
        return cli("compare", *flags, *BASELINE).code

    make_seeds("s/base", [2.0, 2.0, 2.0], noise=TINY)
    make_seeds("s/deep", [1.989, 1.99, 1.991], DEEP, noise=TINY)  # -0.01 ± 0.0025
    for min_effect, verdict in [(0.012, "better"), (0.013, "equivalent")]:
        result = heldout.compare("s", baseline="s/base0", min_effect=min_effect)
        assert result["differences"][0]["verdict"] == verdict
    assert code("s", "--require", "better") == 0
    assert code("s", "--require", "worse") == 1
    assert code("s", "--require", "better", "--min-effect", 0.02) == 1
    assert code("s", "--require", "better", "--require", "equivalent", "--min-effect", 0.02) == 0
    assert code("s/base0", "s/deep0", "--require", "better") == 1  # "better (one seed)"
    assert code("s/base0", "s/base1", "--require", "better") == 1  # there is no difference at all
    assert cli("compare", "s", "--require", "better").refused("needs --baseline")
    assert cli("compare", "s", "--require", "equivalent").refused("needs --min-effect")
    assert cli("compare", "s", "--min-effect", 0).refused("--min-effect")


def test_an_unclear_difference_says_what_would_settle_it(cli, make_seeds):
    make_seeds("s/base", [2.0, 2.0, 2.0], noise=TINY)
    make_seeds("s/deep", [1.98, 1.99, 2.0], DEEP, noise=TINY)
    result = cli("compare", "s", *BASELINE, "--json").json()
    # Power tables give 10 pairs for an effect of one standard deviation, at 80% power.
    assert result["differences"][0]["seeds_needed"] == 10
    assert "About 10 seeds of each" in " ".join(result["notes"])
    make_seeds("single", [2.0], DEEP)
    assert "begin with 3" in cli("compare", "s/base0", "single0").out


def test_no_number_of_seeds_makes_up_for_a_short_text(cli, make_seeds):
    make_seeds("s/base", [2.0] * 3)
    # The halves of the text disagree. Only one row calls them sources, so they count as none.
    make_seeds("s/deep", [{"a": 1.9, "b": 2.098}] * 3, DEEP)
    result = cli("compare", "s", *BASELINE, "--json").json()
    [difference] = result["differences"]
    assert (difference["seeds_needed"], difference["needs_more_text"]) == (None, True)
    assert difference["sources"] == {}
    assert "too short for any number of seeds" in " ".join(result["notes"])


def test_a_change_that_helps_on_average_and_harms_a_source_shows_as_such(cli, make_seeds):
    make_seeds("s/base", [{"code": 2.0, "law": 3.0}] * 3)
    make_seeds("s/deep", [{"code": 1.5, "law": 3.05}] * 3, DEEP)
    result = cli("compare", "s", *BASELINE, "--json").json()
    [whole] = result["differences"]
    assert (whole["difference"], whole["verdict"]) == (pytest.approx(-0.225), "better")
    assert margin(whole) < 0.005  # that the sources disagree is no noise, and would give 0.1
    assert {name: (d["difference"], d["verdict"]) for name, d in whole["sources"].items()} == {
        "code": (pytest.approx(-0.5), "better"),
        "law": (pytest.approx(0.05, abs=1e-6), "worse"),
    }
    assert result["runs"][0]["sources"]["law"]["value"] == pytest.approx(3.05)
    assert result["notes"][0].startswith("s/deep0 is worse than s/base0 on law, although")
    assert "| law | s/deep0 | 3.0500" in cli("compare", "s", *BASELINE, "--markdown").out
    assert "sources.law.verdict" in cli("compare", "s", *BASELINE, "--csv").out
