"""The tables that `compare` writes for a terminal, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest

AWKWARD = "[a]_b&c%d#e$f{g}~^\\<|>* β₂ 西"
LONG = "A learned scale on each branch, as in some_package.ResidualWWWWWWWWWWWWWWWWWWWWWWWWWWWWWW"


def test_csv_gives_each_setting_a_column_and_keeps_the_old_ones(cli, make_run):
    for width in (16, 32):
        make_run(f"s/base{width}", 2.0, {"model.width": width})
        make_run(f"s/deep{width}", 1.5, {"model.width": width, "model.layers": 2, "batch_size": 9})
    printed = cli("compare", "s", "--baseline", "model.layers=1", "--by", "model.width", "--csv")
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    columns = "name", "model.width", "model.layers", "batch_size", "verdict"
    assert [[row[key] for key in columns] for row in rows] == [
        ["s/deep16", "16", "2", "9", "better (one seed)"],
        ["s/base16", "16", "1", "6", "baseline"],
        ["s/deep32", "32", "2", "9", "better (one seed)"],
        ["s/base32", "32", "1", "6", "baseline"],
    ]
    assert float(rows[0]["difference"]) == pytest.approx(-0.5)
    assert float(rows[0]["train_seconds"]) == 60
    assert printed.out.startswith(
        "name,runs,settings,unit,value,spread,loss,perplexity,bits_per_byte,difference,ci95_low,"
        "ci95_high,significant,verdict,"
    )
    assert list(rows[0])[-1] == "split"


def study_of(make_study, widths, seeds=2):
    arms = {"baseline": 3.0, LONG: 3.25, AWKWARD: 2.5}
    cells = [
        (arm, {"model.width": width}, None if (arm, width) == (LONG, 2) else loss - width / 10, 1e9)
        for width in widths
        for arm, loss in arms.items()
    ]
    return make_study(cells, seeds).path


def test_a_study_is_one_table_of_arms_by_conditions(cli, make_study):
    study = study_of(make_study, [1, 2])
    table = cli("compare", study, "--markdown").out.partition("\n\n")[0].splitlines()
    cells = [re.sub(r" ± [\d.]+|\\", "", line)[2:-2].split(" | ") for line in table]
    assert [cells[0], *cells[2:]] == [
        ["model.width", "1", "2"],
        ["baseline", "2.9050", "2.8050"],
        [LONG, "3.1550 (**+0.2500**)", "diverged"],
        [AWKWARD.replace("\\", ""), "2.4050 (**-0.5000**)", "2.3050 (**-0.5000**)"],
    ]
    latex = cli("compare", study, "--latex").out
    assert latex.count(r"\begin{tabular}") == 1
    assert r"\Cell{$2.9050_{\pm .0071}$} & \Cell{$2.8050_{\pm .0071}$}" in latex
    assert latex.count(r"\mathbf{-0.5000}") == 2
    assert r"{[}a{]}\_b\&c\%d\#e\$f\{g\}" in latex.replace(r"\penalty9999{}", "")

    tables = [line for line in cli("compare", study).out.splitlines() if "  " in line]
    assert max(map(len, tables)) == 100
    assert any("3.1550 ± 0.0071" in line for line in tables)


def test_without_conditions_the_columns_are_the_sources(cli, make_seeds):
    make_seeds("s/base", [{"law": 8.0, "code": 4.0}, {"law": 8.2, "code": 4.2}])
    header, _, row = cli("compare", "s", "--markdown").out.splitlines()[:3]
    assert header == "| source | all | law | code |"
    assert re.findall(r"([\d.]+) ±", row) == ["6.100", "8.100", "4.100"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("conditions", [1, 4])
def test_latex_compiles_and_fits_a_column(cli, make_study, conditions):
    study = study_of(make_study, range(1, conditions + 1), seeds=1)
    Path("table.tex").write_text(cli("compare", study, "--latex").out, "utf-8")
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn,11pt]{article}\usepackage{booktabs}\begin{document}"
        r"\begin{table}\input{table}\caption{Results}\end{table}\end{document}"
    )
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout


def test_an_edit_shows_one_hash_and_a_class_keeps_its_name_whole(cli, make_run):
    name = "my_parts.NormalisedQueries"
    for folder in "a", "b":
        with make_run(folder, 2.0, {"model.attention._target_": name}).updating() as record:
            record.training.code, record.training.code_files = folder * 8, {"mine": folder * 8}
    make_run("stock", 2.1, {"model.attention._target_": "heldout.Attention"})
    printed = cli("compare", "a", "b", "stock").out
    assert sorted(re.findall(r"(code\S*)=(\w)", printed)) == [("code.mine", e) for e in "ab"]
    assert printed.count(name) == 2
    assert "each pair" in printed
    assert "pair of" not in cli("compare", "a", "b", "stock", "--baseline", "stock").out


def test_a_hash_is_shown_only_where_nothing_else_differs(cli, make_run):
    def train_on(text, folder, settings=None):
        run = make_run(folder, 2.0, settings)
        splits = run.record.splits | {"train": text * 64}
        run.write_record(run.record.model_copy(update={"splits": splits}))

    train_on("a", "base")
    train_on("b", "edited")
    train_on("c", "more", {"data.sources": {"extra": {"path": "/x.txt", "split": [1, 0]}}})
    printed = cli("compare", "base", "edited", "more").out
    assert re.findall(r"text\.train=(\w)", printed) in (["a", "b"], ["b", "a"])
    assert "text.train" not in cli("compare", "base", "more", "--csv").out
