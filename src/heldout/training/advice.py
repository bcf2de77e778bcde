"""What a finished run's curve and clock suggest that its user should change."""

from collections.abc import Iterator

from heldout.runs.folder import Run

_CLEAR = 0.01  # nats per token
_TOLERANCE = 0.15  # of budget.minutes
_FEW_EPOCHS = 8  # beyond them, the last fall of the loss comes from the decay of the rates


def on(run: Run) -> Iterator[str]:
    config, nets = run.config(), [e for e in Run.under(run.members) or [run] if _takes_steps(e)]
    minutes, seconds = config.get("budget", {}).get("minutes"), run.meta().get("seconds")
    ends_sooner = minutes and (seconds or 0) < 60 * minutes * (1 - _TOLERANCE)
    if ends_sooner and (seconds or not nets):
        reason = "this text has no more to give, or it met a limit of yours"
        reason = reason if nets else "counting is quick"
        yield f"It ended before budget.minutes={minutes:g}: {reason}."
    if minutes and (seconds or 0) > 60 * minutes * (1 + _TOLERANCE):
        yield (
            f"It took longer than budget.minutes={minutes:g}. Starting, reading the text and "
            "scoring its validation split need their time: give more, or a smaller data.split."
        )
    if not nets:
        return
    rows = nets[0].metrics()
    best, last = min(rows, key=lambda row: row["val_loss"]), rows[-1]
    is_falling = len(rows) == 1 or rows[-2]["val_loss"] > last["val_loss"] + _CLEAR
    subject = "The first net" if nets[0] is not run else "The net"
    if best["step"] <= 0.75 * last["step"] and last["val_loss"] > best["val_loss"] + _CLEAR:
        key = "model.dropout" if nets[0] is run else "++model.net.dropout"
        more = min(0.6, nets[0].config()["model"].get("dropout", 0) + 0.2)
        yield (
            f"{subject} overfitted after step {best['step']} of {last['step']}. Try "
            f"{key}={more:.2g} or trainer.max_steps={best['step']}, or give it more text."
        )
    elif best is last and is_falling and last["epoch"] < _FEW_EPOCHS:
        longer = f"trainer.max_steps={2 * last['step']}"
        longer = f"budget.minutes={2 * minutes:g}" if minutes and not ends_sooner else longer
        yield f"{subject} was still improving. For a better model, train with {longer}."


def _takes_steps(run: Run) -> bool:
    return bool(run.metrics()[-1]["step"])
