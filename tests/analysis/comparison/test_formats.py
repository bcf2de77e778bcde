"""The tables that `compare` writes as CSV and LaTeX."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest

AWKWARD = "[a]_b&c%d#e$f{g}~^\\<|>*"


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


@pytest.fixture
def latex(cli, make_seeds):
    cost = {"train_flops": 15 * 10**11, "train_tokens": 1_234_567}
    make_seeds("s/base", [{"a_b": 8.0, "c": 8.0}, {"a_b": 8.2, "c": 8.2}], cost=cost)
    make_seeds(AWKWARD, [{"a_b": 7.0, "c": 7.0}], {"model.layers": 2})
    printed = cli("compare", "s", f"{AWKWARD}0", "--by", "model.width", "--latex")
    assert printed.code == 0, printed.err
    return printed.out


def test_latex_has_numbers_as_math_and_names_as_text(latex):
    assert r"$8.1000 \pm 0.1414$ & $3{,}294.47$" in latex
    assert r"$1.23\mathrm{M}$ & $1.50 \times 10^{12}$" in latex
    assert r"{[}a{]}\_b\&c\%d\#e\$f\{g\}\textasciitilde{}" in latex
    tables = re.findall(r"\\begin\{tabular\}\{(\w+)\}\n\\toprule\n(.*?)\\bottomrule", latex, re.S)
    assert len(tables) == 3  # the losses, the sources and the costs
    for alignment, body in tables:
        rows = [line for line in body.splitlines() if " & " in line]
        assert {line.count(" & ") + 1 for line in rows} == {len(alignment)}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(latex):
    Path("table.tex").write_text(latex, "utf-8")
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(start + r"\input{table}\end{document}")
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
