from contextlib import nullcontext

import pytest


@pytest.fixture
def undrawn(monkeypatch):
    """Leaves the report's charts blank, since drawing takes longer than a tiny training."""
    drawing = "heldout.analysis.report.drawing"
    monkeypatch.setattr(f"{drawing}._drawn", lambda chart, palette: nullcontext())
    monkeypatch.setattr(f"{drawing}._saved", lambda figure, kind: b"<svg></svg>")
