"""The report's comparisons, read back from the CSV files of --figures."""

import csv
import shutil
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest

from heldout.analysis.comparison.compare import compare_folders
from heldout.analysis.report import charts, drawing
from heldout.options import CompareOptions
from heldout.runs.folder import Run

DIFFERENCE, LOSS = "difference in loss (nats per token)", "loss (nats per token)"


def numbers(name, *columns):
    with Path(f"figures/{name}.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [tuple(cell(row[column]) for column in columns) for row in rows]


def cell(text):
    try:
        return round(float(text), 5)
    except ValueError:
        return text


def page():
    return Path("report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["west", "西"])
def test_a_character_that_the_pdfs_font_lacks_is_reported(name, monkeypatch):
    said = []
    monkeypatch.setattr(drawing.log, "warning", lambda *arguments: said.append(arguments))
    chart = drawing.Chart("c", "", "", "x", "loss", [drawing.Series(name, [drawing.Point(1, 2)])])
    drawing.write_files([chart], Path("figures"), drawing.Palette())
    assert bool(said) != name.isascii()


def test_a_chart_is_written_with_names_and_the_same_bytes_each_time():
    points = [drawing.Point("=1+1", -0.5, (-0.75, -0.25))]
    chart = drawing.Chart("c", "", "", "source", "loss", [drawing.Series("_a $x^$", points)])
    drawing.write_files([chart, chart], Path("figures"), drawing.Palette())
    for kind in ("pdf", "svg", "csv"):
        assert Path(f"figures/c.{kind}").read_bytes() == Path(f"figures/c-2.{kind}").read_bytes()
    pdf = Path("figures/c.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    labels = {each.strip() for each in ElementTree.parse("figures/c.svg").getroot().itertext()}
    assert {"_a $x^$", "=1+1", "source", "loss"} <= labels
    assert numbers("c", "source", "loss", "ci95_low") == [("'=1+1", -0.5, -0.75)]


@pytest.mark.parametrize("flops", [(5.5e9, 1.5e10), (3e10, 1.2e11), (7e10, 1.2e11)])
def test_the_labels_of_a_logarithmic_axis_do_not_overlap(flops):
    line = drawing.Series("a", [drawing.Point(each, 2.0) for each in flops])
    chart = drawing.Chart("c", "", "", "x", "y", [line], log_x=True)
    with drawing._drawn(chart, drawing.Palette()) as figure:
        figure.draw_without_rendering()
        labels = figure.axes[0].get_xticklabels()
        shown = [e for e in labels if flops[0] <= e.get_position()[0] <= flops[1]]
        boxes = [each.get_window_extent() for each in shown]
    assert len(boxes) > 1
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_a_change_that_helps_on_average_and_harms_one_source(cli, make_seeds, undrawn):
    make_seeds("runs/a", [{"code": 2.0, "logs": 1.0}] * 2)
    make_seeds("runs/b", [{"code": 1.5, "logs": 1.1}] * 2, {"model.dropout": 0.1})
    result = cli("report", "runs", "--baseline", "model.dropout=0", "--figures", "figures")
    assert result.out == "report.html\nfigures\n"
    assert numbers("differences", DIFFERENCE, "verdict") == [(-0.2, "better")]
    assert numbers("difference-by-source", "model", "source", DIFFERENCE, "verdict") == [
        ("model.dropout=0.1", "code", -0.5, "better"),
        ("model.dropout=0.1", "logs", 0.1, "worse"),
    ]
    top, _, rest = page().partition("Result for each source")
    assert "by -0.2000 nats per token" in top
    assert "model.dropout=0.1 is worse than model.dropout=0 on logs" in top
    assert ">1.5000<" in rest
    assert ">1.1000<" in rest
    gains, _, losses = rest.partition("that gain most")[2].partition("that lose most")
    assert (gains.count(", in code<"), gains.count(", in logs<")) == (3, 0)
    assert losses.partition("</details>")[0].count(", in logs<") == 3


def test_a_group_that_holds_every_token_has_the_interval_of_the_whole(cli, make_seeds, undrawn):
    make_seeds("runs/a", [{"code": 2.0, "logs": 1.0}] * 2, text="7")
    make_seeds("runs/b", [{"code": 1.5, "logs": 1.1}] * 2, {"model.dropout": 0.1}, text="7")
    assert cli("report", "runs", "--baseline", "model.dropout=0", "--figures", "figures").code == 0
    columns = DIFFERENCE, "ci95_low", "ci95_high"
    assert numbers("difference-by-character", *columns) == numbers("differences", *columns)


def test_each_arm_is_a_line_of_loss_against_compute_at_its_best_values(cli, make_run, undrawn):
    for width, flops, loss in [(16, 10**9, 3.0), (32, 4 * 10**9, 2.5)]:
        for dropout, gain in [(0.0, 0), (0.1, 0.2)]:
            for scale, harm in [(1, width == 16), (2, width == 32)]:
                settings = {"model.width": width, "model.dropout": dropout, "lr_scale": scale}
                folder = f"runs/{width}-{dropout}-{scale}"
                make_run(folder, loss - gain + harm, settings, cost={"train_flops": flops})
    flags = ["--baseline", "model.dropout=0", "--by", "model.width", "--best-of", "lr_scale"]
    assert cli("report", "runs", *flags, "--figures", "figures").code == 0
    assert sorted(numbers("loss-against-compute", "model", "training compute (FLOPs)", LOSS)) == [
        ("model.dropout=0.0", 1e9, 3.0),
        ("model.dropout=0.0", 4e9, 2.5),
        ("model.dropout=0.1", 1e9, 2.8),
        ("model.dropout=0.1", 4e9, 2.3),
    ]
    assert numbers("differences", "row", DIFFERENCE) == [
        ("model.width=16", -0.2),
        ("model.width=32", -0.2),
    ]
    assert numbers("difference-by-character-model-width-32", DIFFERENCE)
    assert " ".join(flags) in page()
    assert "compared with model.width=32, the lowest loss" in page()


def test_a_grid_of_sizes_and_lengths_has_one_falling_line_for_each_arm(make_study):
    grid = [(16, 1, 1e9, 3.0), (16, 8, 8e9, 2.7), (32, 1, 4e9, 2.6), (32, 8, 32e9, 2.3)]
    cells = [
        (arm, {"model.width": width, "trainer.max_steps": steps}, loss - gain, flops)
        for width, steps, flops, loss in grid
        for arm, gain in [("baseline", 0), ("mine", 0.1)]
    ]
    comparisons = compare_folders([make_study(cells, seeds=1).path], None, CompareOptions())
    [chart] = charts.overview(comparisons)
    assert [each.name for each in chart.series] == ["baseline", "mine"]
    for series, gain in zip(chart.series, [0, 0.1], strict=True):
        assert [point.x for point in series.points if point.is_hollow] == [8e9]
        assert all(a[0] < b[0] and a[1] > b[1] for a, b in pairwise(series.line))
        assert series.line[-1] == pytest.approx((32e9, 2.3 - gain), abs=1e-3)


def test_a_study_across_experiments_has_its_figures_of_compute_and_tuning(make_study):
    sizes = [("small", 3, 1e9), ("large", 2, 9e9)]
    study = make_study([("baseline", {"experiment": e}, *rest) for e, *rest in sizes], seeds=1)
    losses = [{"value": v, "loss": loss} for v, loss in [(3, None), (1, 3.0), (0.3, 3.2)]]
    trial = {"name": "baseline", "condition": {}, "key": "lr_scale", "chosen": 1, "losses": losses}
    study.write_results({"trials": [trial]})
    compute, tuning = charts.overview(compare_folders([study.path], None, CompareOptions()))
    assert [[point.x for point in each.points] for each in compute.series] == [[1e9, 9e9]]
    assert [(point.x, point.y) for point in tuning.series[0].points] == [(0.3, 3.2), (1, 3.0)]
    written = drawing.rendered([compute, tuning], drawing.Palette(), ["pdf"])
    assert [*written] == ["loss-against-compute.pdf", "tuning-lr-scale.pdf"]


def test_a_running_job_is_marked_and_has_a_curve_within_its_first_epoch(cli, stages, undrawn):
    shutil.copytree(stages / "done", "done")
    shutil.copytree(stages / "at7", "going")
    assert cli("report", "going", "--baseline", "done", "--figures", "figures").code == 0
    assert "step 6 of 8" in page()
    assert "cannot be judged (not comparable)" in page()
    assert "heldout eval going" not in page()
    assert not Path("figures/loss-against-compute.csv").exists()
    points = numbers("training", "model", "text", "epoch", LOSS)
    assert 0 < max(epoch for _, _, epoch, _ in points) < 1
    for name, folder, steps in [("done", "done", 8), ("going (running)", "going", 6)]:
        losses = [loss for *key, _, loss in points if key == [name, "training"]]
        assert losses == [round(row["train_loss"], 5) for row in Run(folder).loss_curve()]
        assert len(losses) == steps

    assert cli("report", "going").code == 0
    assert "step 6 of 8" in page()


def test_figures_replace_only_their_own_unedited_files(cli, make_run, undrawn):
    def report(loss):
        make_run(f"run{loss}", loss)
        return cli("report", f"run{loss}", "--figures", ".", "--out", f"{loss}.html")

    assert (report(1).code, report(2).code) == (0, 0)
    assert float(Path("loss-by-position.csv").read_text().split(",")[-1]) == pytest.approx(2, 0.1)
    Path("training.svg").write_text("edited")
    before = Path("loss-by-position.csv").read_text()
    assert report(3).refused("training.svg")
    assert Path("training.svg").read_text() == "edited"
    assert Path("loss-by-position.csv").read_text() == before
    assert not Path("3.html").exists()


def test_it_says_when_there_are_no_figures(cli, trained, undrawn):
    assert "no charts" in cli("report", trained["ngram"], "--figures", "figures").err


@pytest.mark.parametrize("name", ["plot.pdf", "taken", "taken/inner", "report.html"])
def test_figures_need_a_folder(cli, trained, name):
    Path("taken").write_text("")
    assert cli("report", trained["ngram"], "--figures", name).refused("--figures")
    assert not Path("report.html").exists()
