"""Sets up the command line's process for training. The Python API leaves a user's own alone."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from heldout.support import machine

# Lightning imports torchmetrics, which imports each of these if it is installed. heldout uses
# none of them in training, and together they cost 2 s or more.
_UNUSED = ("transformers", "matplotlib", "scipy", "torchvision", "torchaudio")


@contextmanager
def quick_imports() -> Iterator[None]:
    """For the first import of torch and Lightning."""
    from lightning_utilities.core.imports import RequirementCache

    if machine.is_busy():
        # Threads that spin while they wait are 10 to 25% faster on an idle machine, and several
        # times slower on a busy one. OpenMP reads this when torch is imported.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    is_met = RequirementCache.__bool__

    def is_met_and_used(self: RequirementCache) -> bool:
        return not (self.requirement or "").startswith(_UNUSED) and is_met(self)

    RequirementCache.__bool__ = is_met_and_used  # type: ignore[method-assign]
    gc.disable()  # these imports make a million lasting objects, and scanning them frees nothing
    try:
        yield
    finally:
        RequirementCache.__bool__ = is_met  # type: ignore[method-assign]
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()
