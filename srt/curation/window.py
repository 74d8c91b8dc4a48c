"""The rows that one step draws."""

from dataclasses import dataclass

from srt.data.sample import Sample


@dataclass(frozen=True)
class Window:
    step: int  # the optimizer step that it feeds, from 1
    epoch: int
    samples: list[Sample]
    places: int  # in rows, or in tokens under packing
    steps: int  # of the whole run
    steps_per_epoch: int
    dropped: tuple[Sample, ...] = ()  # rows that the trainer can't use at all

    @property
    def steps_left(self) -> int:
        return self.steps - self.step
