"""One step of curation, from top to bottom."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from srt.curation.examiner import Depth, Examiner, unscored
from srt.curation.rewriting import Rewriting
from srt.curation.window import Window
from srt.distributed import Ranks
from srt.reporting.records import StepRecord
from srt.selection.decision import Decision
from srt.selection.ranking import Lottery
from srt.selection.selector import Selector

Review = Callable[[Sequence[Decision], Sequence[np.ndarray]], list[Decision]]


@dataclass(frozen=True)
class Lesson:
    """What the trainer is to train on. `review` decides on rows again, from the training pass's predictions."""

    kept: list[Decision]
    review: Review | None


Reviewed = Mapping[int, Decision]  # by place in a lesson
Step = Generator[Lesson | StepRecord, Reviewed, None]


@dataclass(frozen=True)
class Curator:
    """Every rank runs each step. They share the scoring, and the main rank decides."""

    examiner: Examiner | None  # there is none with curation off
    selector: Selector
    rewriting: Rewriting | None
    ranks: Ranks
    seed: int

    def step(self, window: Window) -> Step:
        """It pauses to give the trainer its `Lesson`, and ends by giving the step's record."""
        examiner, selector, rewriting, on_main = self.examiner, self.selector, self.rewriting, self.ranks.from_main
        started = time.monotonic()

        # Draw
        samples = rewriting.stand_ins(window) if rewriting else window.samples
        lottery = Lottery(self.seed, window.step)
        favoured = on_main(lambda: set() if rewriting else selector.favoured(samples, window.places, lottery))

        # Score
        candidates = (
            examiner.begin(samples, window.step, self.seed, favoured) if examiner else list(map(unscored, samples))
        )

        # Decide. The teacher gets the faulty and suspect rows now, so that it works while the student trains.
        decisions = on_main(lambda: selector.screen(candidates, rewriting.corrected() if rewriting else ()))
        if rewriting:
            decisions = rewriting.exchange(decisions)
        can_see = bool(examiner and examiner.gate.is_active)
        decisions = self._with_scores(on_main(lambda: selector.choose(decisions, window.places, can_see, lottery)))
        seconds = time.monotonic() - started

        # Train. Between forward and backward, a row that fails a check on its whole answer loses its weight.
        kept = [each for each in decisions if each.is_kept]
        reviewed = yield Lesson(kept, self._review if examiner else None)
        changed = {kept[place]: decision for place, decision in reviewed.items()}
        decisions = [changed.get(each, each) for each in decisions]
        decisions += on_main(lambda: selector.screen(list(map(unscored, window.dropped))))

        # Ask the teacher about the rows that were outranked, or found faulty in training
        if rewriting:
            rewriting.send(decisions)

        # Record
        record = StepRecord(window.step, window.epoch, window.places, decisions, seconds, time.monotonic() - started)
        if self.ranks.is_main:
            selector.remember(decisions, window.places)
        if examiner:
            examiner.remember([each.candidate for each in decisions])
            record = examiner.describe(record, self.ranks)
        yield record

    def _review(self, decisions: Sequence[Decision], predictions: Sequence[np.ndarray]) -> list[Decision]:
        assert self.examiner is not None
        candidates = self.examiner.complete([each.candidate for each in decisions], predictions)
        return list(map(self.selector.reconsider, decisions, candidates))

    def _with_scores(self, decisions: list[Decision]) -> list[Decision]:
        """A row that was rejected unread, such as a duplicate, will get no scores from the training pass."""
        unread = [each for each in decisions if each.candidate.is_unread and not each.is_kept]
        if not (unread and self.examiner):
            return decisions
        read = dict(zip(unread, self.examiner.examine([each.sample for each in unread], Depth.HEAD), strict=True))
        return [self.selector.reconsider(each, read[each]) if each in read else each for each in decisions]
