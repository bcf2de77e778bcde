# MOVED
# ruff: noqa
from heldout.training.schedules import MovingEnd as MovingEnd
from heldout.training.schedules import fit_length as fit_length
from heldout.training.schedules import FitLength as FitLength


def make_schedule(optimizer, section, settings, length):  # TEMPORARY: for jobs/neural.py
    from heldout.training import schedules as new

    if "_target_" in section:
        from heldout.support.errors import require

        require(
            section.get("interval", "step") in ("step", "epoch"),
            "scheduler.interval must be step or epoch.",
        )
        new._build(
            optimizer,
            new._with_lengths(
                {k: v for k, v in section.items() if k != "interval"}, settings, length.steps
            ),
        )
