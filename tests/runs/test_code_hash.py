"""The code hash follows what the training code does, wherever that code lives."""

import importlib
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from heldout.runs.code_hashes import hash_code

PLAIN = "def scale(x):\n    return max(x, 2, key=None)\nclass Own:\n    def f(self): scale(1)\n"
COMMENTED = '''"""A module."""
# a comment
def scale(x):
    """Scales."""
    return max(
        x, 2, key=None
    )  # another
class Own:
    """A class."""
    def f(self):
        """A method."""
        scale(1)
'''


def run_script(source):
    """Return the script's globals. Each has its own file, as each would have its own process."""
    (path := Path(f"script-{uuid4().hex}.py").absolute()).write_text(source)
    exec(compile(source, path, "exec"), namespace := {"__name__": "__main__", "__file__": path})
    return namespace


@pytest.mark.parametrize("in_a_file", [True, False])
def test_comments_and_docstrings_do_not_count_and_edits_do(in_a_file, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def hashes(source):
        if not in_a_file:
            return hash_code([run_script(source)["Own"]])
        Path("edited.py").write_text(source)
        try:
            return hash_code([importlib.import_module("edited").Own])
        finally:
            del sys.modules["edited"]

    assert hashes(PLAIN) == hashes(COMMENTED)
    for old, new in [("x, 2", "x, 3"), ("x, 2", "2, x"), ("max", "min"), ("key", "default")]:
        assert hashes(PLAIN) != hashes(PLAIN.replace(old, new))


def test_code_in_a_notebook_counts_by_what_it_does():
    def hashes(cell):
        exec(cell, namespace := {"__name__": "__main__"})
        return hash_code([namespace["Own"]])

    cell = (
        "RATE = 1\nseed = 0\ndef f(x):\n return x + RATE\nclass Own:\n def g(self):\n  return f(3)"
    )
    assert hashes(cell) == hashes("\n# moved\n" + cell.replace("seed = 0", "seed = 1"))
    for old, new in [("RATE = 1", "RATE = 2"), ("x + RATE", "x - RATE"), ("f(3)", "f(4)")]:
        assert hashes(cell) != hashes(cell.replace(old, new))


def test_a_packages_init_and_each_of_several_lambdas_count(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine").mkdir()
    Path("mine/leaf.py").write_text("class Own: pass")

    def hashes(constant, second):
        Path("mine/__init__.py").write_text(f"K = {constant}")
        exec(f"both = [lambda: 1, lambda: {second}]", namespace := {"__name__": "__main__"})
        try:
            return hash_code([importlib.import_module("mine.leaf").Own, *namespace["both"]])
        finally:
            del sys.modules["mine"], sys.modules["mine.leaf"]

    assert hashes(1, 2) == hashes(1, 2)
    assert hashes(1, 2) not in (hashes(2, 2), hashes(1, 3))


def test_a_script_that_was_edited_while_it_ran_is_not_taken_for_the_edit():
    running, edited = run_script(PLAIN), PLAIN.replace("max", "min")
    running["__file__"].write_text(edited)
    assert hash_code([running["Own"]]) != hash_code([run_script(edited)["Own"]])


OPTIONS = """
import argparse, dataclasses, functools, threading
from torch import tanh
args = argparse.Namespace(rate=1, out="runs/0")

@dataclasses.dataclass
class Sizes:
    width: int = 8

class Own:
    @functools.cached_property
    def sizes(self):
        return Sizes()

    @staticmethod
    def f(x):
        return [tanh(each) * args.rate for each in x]
"""


def test_a_script_counts_by_the_options_that_its_classes_use():
    def hashes(old="", new=""):
        return hash_code([run_script(OPTIONS.replace(old, new))["Own"]])

    assert hashes() == hashes("runs/0", "runs/1")
    assert hashes() not in (hashes("rate=1", "rate=2"), hashes("= 8", "= 9"))
    # What cannot be described never counts as the same.
    assert hashes("rate=1", "rate=threading.Lock()") != hashes("rate=1", "rate=threading.Lock()")


def test_an_installed_package_counts_as_a_whole():
    from safetensors import numpy as part

    assert hash_code([part]).keys() == {"safetensors"}
