"""Which rows the teacher is asked about, and how fast the budget goes. It runs on the main rank only."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from srt.console import say
from srt.curation.batch import Batch
from srt.curation.queue import RewriteQueue
from srt.curation.window import Window
from srt.data.sample import Sample
from srt.options import CurationOptions, Reason
from srt.reflection.protocol import Phase
from srt.reflection.teacher import request_for
from srt.selection.decision import Decision
from srt.selection.selector import Selector

_STEPS_AHEAD = 2  # whose rewrites are asked for while this one trains
_STEPS_BETWEEN_USES = 4  # of one rewrite
_MOST_UP_FRONT = 0.7  # of the budget, to allow for that
_BUYING_SHARE = 0.8  # of the run. A rewrite that comes after that has few steps left to be used in
_MANY_PASSES = 5
_WEAK = (Reason.OUTRANKED, Reason.TOO_EASY)  # such a row has no fault, and gets a harder instruction


class Asker:
    def __init__(
        self, queue: RewriteQueue, options: CurationOptions, selector: Selector, windows: Iterator[Window]
    ) -> None:
        """`windows` is a second reader of the run's windows, which goes ahead of the trainer's."""
        self.queue, self.options, self.selector, self._windows = queue, options, selector, windows
        self._barren_windows = 0  # drawn ahead since one had a row to send

    def announce(self, batch: Batch) -> None:
        """Say what the run may cost, before it has cost anything."""
        window, budget, first = batch.window, self.options.teacher_max_calls, batch.decisions[:16]
        requests = (request_for(each.sample, each.candidate.scores, Phase.RESPONSE, each.reason) for each in first)
        questions = [self.queue.teacher.question(request) for request in requests if request]
        self.queue.calls.announce(questions, min(budget, len(Phase) * len(window.samples) * window.steps))
        if not batch.quota:
            return
        say(f"{self.options.rewrite_share:.0%} of each batch waits for accepted rewrites.")
        if budget and (passes := batch.quota / batch.usual_row * window.steps / budget) >= _MANY_PASSES:
            say(
                f"The budget is small for that: the average rewrite may be trained on {passes:.0f} times or more. "
                "Raise `teacher_max_calls`, or lower `rewrite_share` or the number of steps."
            )

    def send_rejected(self, decisions: Sequence[Decision], batch: Batch) -> None:
        """Those that `reflect_on` names: faults first, the most doubtful of them first; then the easiest weak rows."""
        window, reasons = batch.window, set(self.options.reflect_on) - {Reason.SUSPECT}
        named = [each for each in decisions if each.reason in reasons and self.queue.may_ask(each.sample)]
        head_start = 2 * self.options.teacher_concurrency
        for fault in _most_doubtful_first([each for each in named if each.reason not in _WEAK]):
            self.queue.ask(fault, Phase.RESPONSE, self._is_due(window, window.steps_per_epoch, head_start))
        weak = [each for each in named if each.reason in _WEAK]
        for decision in sorted(weak, key=lambda each: each.candidate.scores.ifd or 0.0):
            if not batch.quota:
                self._ask_for_better(decision, self._is_due(window, window.steps, head_start))
            elif self._lacks_rewrites(batch):
                self._ask_for_better(decision, self.may_pay_for_share(batch))

    def hold_suspects(self, batch: Batch) -> None:
        """Send the most doubtful sound rows for review, as far as the budget reaches. They wait for the verdict."""
        for decision in _most_doubtful_first(batch.sound_originals):
            suspect = self.selector.hold(decision)
            if self._is_worth_asking() and not self.queue.was_asked(decision.sample):
                self.queue.ask(suspect, Phase.RESPONSE, self._is_due(batch.window, batch.window.steps_per_epoch))
            if self.queue.holds(decision.sample):  # perhaps since the epoch before
                batch.swap(decision, suspect)

    def send_for_share(self, batch: Batch) -> None:
        """Keep enough of the batch's sound rows with the teacher to fill the share of this step and the next few."""
        self._send_sound(batch.sound_originals, batch, math.inf)

    def draw_ahead(self, batch: Batch) -> list[Sample]:
        """Rows of a window to come, if the batch's own were too few for the share. They go to `send_ahead`."""
        while self.has_rows_ahead(batch.window) and self._lacks_rewrites(batch) and self.may_pay_for_share(batch):
            window = next(each for each in self._windows if each.step > batch.window.step)
            self._barren_windows += 1
            if samples := [each for each in window.samples if self.queue.may_ask(each)]:
                return samples
        return []

    def send_ahead(self, decisions: Sequence[Decision], batch: Batch) -> None:
        """A quota's worth at most, so that their own step has originals left for the rest of its batch."""
        self.send_rejected(decisions, batch)
        self._send_sound([each for each in decisions if each.reason == Reason.SELECTED], batch, batch.quota)
        if any(each.sample.index in self.queue.open for each in decisions):
            self._barren_windows = 0

    def has_rows_ahead(self, window: Window) -> bool:
        return self._barren_windows < 2 * window.steps_per_epoch  # that many always hold one whole epoch

    def may_pay_for_share(self, batch: Batch) -> bool:
        """The pace gives way at first, since a few rewrites that come up in step after step do more harm than good."""
        queue, window, budget = self.queue, batch.window, self.options.teacher_max_calls
        batches = (len(queue.accepted) + queue.rewrites_expected) * batch.usual_row / batch.quota
        head_start = budget if batches < 1 else _MOST_UP_FRONT * budget if batches < _STEPS_BETWEEN_USES else 0
        return self._is_due(window, math.ceil(_BUYING_SHARE * window.steps), head_start)

    def _send_sound(self, sound: Sequence[Decision], batch: Batch, most: float) -> None:
        askable = (each for each in sound if self.queue.may_ask(each.sample))
        for decision in sorted(askable, key=_promise, reverse=True):
            if most <= 0 or not self._lacks_rewrites(batch):
                return
            if self._ask_for_better(replace(decision, reason=Reason.OUTRANKED), self.may_pay_for_share(batch)):
                most -= self.selector.size(decision.sample)

    def _ask_for_better(self, decision: Decision, may_pay: bool) -> bool:
        """Weak rows and the paper's method get both phases, where the row and the teacher allow a new instruction."""
        is_wanted = self.options.rewrite_share == 1 or decision.reason in self.options.reflect_on
        phases = Phase if is_wanted and self.queue.funnel.gives_instructions(self.queue.ready) else [Phase.RESPONSE]
        return any(self.queue.ask(decision, phase, may_pay) for phase in phases)

    def _lacks_rewrites(self, batch: Batch) -> bool:
        """Whether this step and the next few need more than have been asked for, and the queue has room."""
        queue = self.queue
        if not (batch.quota and self._is_worth_asking() and queue.unanswered < queue.calls.capacity // 2):
            return False
        needed = max(0, batch.shortfall) + batch.quota * min(_STEPS_AHEAD, batch.window.steps_left)
        return queue.rewrites_expected * batch.usual_row < needed

    def _is_worth_asking(self) -> bool:
        """A teacher that is away gets one question at a time, to show when it is back."""
        return not (self.queue.is_teacher_away and self.queue.unanswered)

    def _is_due(self, window: Window, steps: int, head_start: float = 0) -> bool:
        """Whether another call keeps to a pace that spends the budget evenly, by the last but one of `steps`.

        Faults and suspects are paced over the first epoch, in which every row is seen.
        """
        budget = self.options.teacher_max_calls
        due = math.ceil(budget * window.step / max(1, min(steps, window.steps) - 1))
        return self.queue.calls_committed < min(budget, max(head_start, due))


def _promise(decision: Decision) -> float:
    """A rewrite is accepted only if there is an r-IFD to lower. Among such rows, a long one has more to learn from."""
    return len(decision.sample.response_ids) ** 0.25 * (decision.candidate.scores.rifd or 1.0)


def _most_doubtful_first(decisions: Sequence[Decision]) -> list[Decision]:
    return sorted(decisions, key=lambda each: -each.candidate.doubt)
