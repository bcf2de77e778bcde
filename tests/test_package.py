import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, TINY, finish

import heldout

HEAVY = {"torch", "lightning", "hydra", "datasets", "transformers", "matplotlib", "numpy"}
# Imports may only point down this list.
LAYERS = [
    *("api", "cli", "studies", "training", "job", "parent", "budget", "plan", "sizing", "config"),
    "own_optimizer",
    *("analysis", "runs", "models", "scoring", "nets", "data", "options", "support"),
]
EXCEPTIONS = {("hydra", "importing.py"), ("omegaconf", "config.py")}


def heavy_imports(*arguments):
    output = finish([sys.executable, "-X", "importtime", "-m", "heldout", *arguments])
    return HEAVY & set(re.findall(r"\| +(\w+)$", output, re.MULTILINE))


def test_commands_import_only_what_they_need(trained, text_file):
    assert heavy_imports("--help") == set()
    assert heavy_imports("compare", *trained.values()) == {"numpy"}
    assert heavy_imports("train", "model=ngram", "data=custom", f"data.path={text_file}") == {
        "numpy",
        "hydra",
    }
    assert heavy_imports("eval", trained["transformer"]) == {"numpy", "torch"}


@pytest.mark.slow
def test_the_patch_that_spares_lightning_unused_imports_still_works_and_is_still_needed():
    """When this fails, torchmetrics has changed: mend or drop the patch in `quick_imports`."""
    pytest.importorskip("transformers")
    loaded = "import sys; print({'transformers', 'matplotlib'} & set(sys.modules) or 'neither')"
    patched = "from heldout.training.environment.process_state import quick_imports\n"
    patched += "with quick_imports(): import lightning"
    assert "neither" in finish([sys.executable, "-c", f"{patched}\n{loaded}"])
    assert {"transformers", "matplotlib"} & set(
        finish([sys.executable, "-c", f"import lightning\n{loaded}"]).split("'")
    )


def test_hydras_help_text_still_needs_the_patch_for_python_3_14():
    """When this fails, drop the patch of argparse in cli/hydra_app.py."""
    from hydra._internal.utils import get_args_parser

    assert any(not isinstance(each.help, str | None) for each in get_args_parser()._actions)


def test_imports_run_one_way():
    for path in (ROOT / "src/heldout").rglob("[!_]*.py"):
        layer, source = (
            path.relative_to(ROOT / "src/heldout").parts[0].removesuffix(".py"),
            path.read_text("utf-8"),
        )
        for imported in re.findall(r"from heldout(?:\.| import )(\w+)", source):
            assert LAYERS.index(imported) >= LAYERS.index(layer), f"{path} imports {imported}"
        for library, home in [("hydra", "cli"), ("omegaconf", "cli"), ("lightning", "training")]:
            at_home = layer == home or (library, path.name) in EXCEPTIONS
            assert at_home or not re.search(rf"^\s*(import|from) {library}\b", source, re.M)


def test_only_one_module_knows_lightnings_loops():
    internals = r'fit_loop|epoch_loop|val_check_batch|\._trainer\b|\["loops"\]'
    for path in (ROOT / "src/heldout").rglob("*.py"):
        if path.name != "lightning_internals.py" and path.parent.name != "migrations":
            assert not re.search(internals, path.read_text("utf-8")), path


def test_every_public_name_exists_and_is_documented():
    guide = (ROOT / "docs/python.md").read_text("utf-8")
    for name in heldout.__all__:
        assert getattr(heldout, name).__name__ == name
        assert f"heldout.{name}" in guide


@pytest.mark.slow
def test_the_python_guides_examples_run(trained, text_file):
    shutil.copytree(trained["lstm"], "runs/my-run")
    shutil.copy(text_file, "my.txt")
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S
    )
    assert len(examples) >= 3
    for example in examples:
        exec(example, {})


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_trains_outside_the_checkout(text_file, tmp_path):
    pytest.importorskip("hatchling")
    finish([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT])
    [wheel] = Path("dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = [
        sys.executable,
        "-c",
        "from heldout.config import *; print(config_folder())",
    ]
    assert str(tmp_path / "site") in finish(where, env=environment)
    data = ["data=custom", f"data.path={text_file}", "out=run"]
    finish([sys.executable, "-m", "heldout", "train", *data, *TINY["ngram"]], env=environment)
    assert Path("site/heldout/analysis/report/page.html").exists()
