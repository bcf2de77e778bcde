"""The training loss against the step, at a resolution that suits a run of any length."""

from collections.abc import Sequence

_MAX_POINTS = 128


class LossCurve:
    """Averages the training loss over stretches of steps, which double as the run grows.

    Each point is [first step, last step, sum of the losses]. They are plain lists, because they go
    into the checkpoint.
    """

    def __init__(self, saved: Sequence[Sequence[float]] = ()) -> None:
        self.points = [list(point) for point in saved]

    def add(self, step: int, loss: float) -> None:
        width = 1 << ((step - 1) // _MAX_POINTS).bit_length()
        has_doubled = step - 1 == _MAX_POINTS * width // 2
        pending: list[list[float]] = [[step, step, loss]]
        if has_doubled:
            pending, self.points = self.points + pending, []
        for first, last, total in pending:
            if self.points and (self.points[-1][0] - 1) // width == (first - 1) // width:
                self.points[-1] = [self.points[-1][0], last, self.points[-1][2] + total]
            else:
                self.points.append([first, last, total])

    def rows(self) -> list[dict[str, float]]:
        """Return the lines of loss_curve.jsonl."""
        return [
            {"first_step": first, "last_step": last, "train_loss": total / (last - first + 1)}
            for first, last, total in self.points
        ]
