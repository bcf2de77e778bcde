import io
import sys

from heldout.support import terminal
from heldout.support.errors import log


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_one_progress_bar_shows_at_a_time(monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(terminal, "_SECONDS_BEFORE_BAR", 0)
    monkeypatch.setenv("TERM", "xterm")
    caplog.set_level("INFO", log.name)

    def show(label):
        meter = terminal.ProgressMeter(label, 10)
        meter.advance()
        return meter

    with show("Training"), show("Scoring"):
        pass
    with show("Writing"):
        pass
    shown = [label for label in ("Training", "Scoring", "Writing") if label in screen.getvalue()]
    assert shown == ["Training", "Writing"]
