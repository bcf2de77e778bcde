"""`choices_from=RUN`: repeats the choices that another run made from the speed of its machine.

Timings vary, so two seeds under `budget.minutes` may otherwise get nets of different sizes, and
could not be pooled.
"""

from heldout.runs.folder import Run
from heldout.support.errors import require
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Settings


def with_choices_of(run: Run, settings: Settings) -> Settings:
    """Return the settings with the run's automatic choices, except for keys that were typed."""
    config, meta = run.config(), run.meta()
    require(
        config["model"]["_target_"] == settings.model["_target_"]
        and config.get("budget", {}).get("minutes") == settings.length.minutes,
        f"{run.folder} has another model or another budget.minutes, so its automatic choices do "
        "not suit this run. Repeat its overrides, or leave choices_from out.",
    )
    is_timed = settings.length.follows_clock  # other choices follow from the text alone
    if settings.model_kind == "mixture" and is_timed:
        require(config["model"].get("members"), f"{run.folder} has not chosen its nets yet.")
        return settings.with_values(
            {"model.members": config["model"]["members"], "budget.by_steps": True}
        )
    if settings.model_kind != "neural":
        return settings
    precision = meta.get("training", {}).get("precision")
    if precision and settings.trainer.precision == "auto":
        settings = settings.with_values({"trainer.precision": precision})
    if not is_timed:
        return settings
    require("chosen" in meta, f"{run.folder} is too old to have recorded its automatic choices.")
    choices = {
        key: value
        for key, value in meta["chosen"].items()
        if origin_of(settings, key) is not Origin.TYPED
    }
    # The number of steps is only a first estimate. This run still follows its own clock.
    _, steps = config["budget"]["ends"][-1]
    return settings.with_choices(choices | {"budget.ends": [[0, steps]]})
