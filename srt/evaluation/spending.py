"""What a run spent, from its logs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from srt.reporting.folder import RunFolder


@dataclass(frozen=True)
class Spending:
    """Totals over a run. A row counts each time it is trained on. None is a figure that the run didn't log."""

    steps: int
    rows_trained: int
    tokens_trained: int | None
    tokens_scored: int | None
    seconds: float | None
    teacher_calls: int

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        steps = list(run.read("steps"))
        totals = {
            name: sum(step[name] for step in steps) if all(name in step for step in steps) else None
            for name in ("rows_trained", "tokens_trained", "tokens_scored", "step_seconds")
        }
        return cls(
            steps=len(steps),
            rows_trained=totals["rows_trained"] or sum(each["weight"] > 0 for each in run.read("decisions")),
            tokens_trained=totals["tokens_trained"],
            tokens_scored=totals["tokens_scored"],
            seconds=totals["step_seconds"],
            teacher_calls=max((int(step["teacher"].get("calls", 0)) for step in steps), default=0),  # a running total
        )


def run_of(model: str) -> RunFolder | None:
    """The logs of the run that saved a model. A checkpoint has none: its run's logs go on past it."""
    folder = RunFolder.of(Path(model))
    return folder if folder.description() else None
