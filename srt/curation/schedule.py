"""When the teacher is asked about which rows, and when training waits for it. It runs on the main rank only."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import islice

from srt.console import say, warn
from srt.curation.queue import RewriteQueue, Trial
from srt.curation.window import Window
from srt.data.sample import Sample
from srt.options import CurationOptions, Reason
from srt.reflection.protocol import Phase
from srt.reflection.teacher import request_for
from srt.selection.decision import Decision
from srt.selection.selector import Selector
from srt.selection.tally import Tally

_PATIENCE_STEPS = 16  # that a rewrite waits for a free place, before it joins a full batch
_STEPS_AHEAD = 2
_MOST_OFFERS = 4
_WAIT_SECONDS = 5.0  # at a time, so that the other ranks never time out
_WANTS_HARDER_INSTRUCTION = (Reason.OUTRANKED, Reason.TOO_EASY)


class Next(Enum):
    """What a step does about the rewrites that it still lacks."""

    TRAIN = auto()
    WAIT = auto()
    DRAW_AHEAD = auto()


class Schedule:
    def __init__(
        self, queue: RewriteQueue, options: CurationOptions, selector: Selector, ahead: Iterator[Window]
    ) -> None:
        """`ahead` is a second reader of the run's windows."""
        self.queue, self.options, self.selector, self._ahead = queue, options, selector, ahead
        self._has_rows_left = True  # that the teacher could still be asked about
        self._offers = Tally()
        self._last_reply = time.monotonic()
        self._is_stalled = self._has_announced = self._has_run_out = False

    def begin(self, window: Window) -> list[Sample]:
        """The window's rows. One whose rewrite was accepted in an earlier epoch is replaced by it."""
        queue, self.window = self.queue, window
        queue.step, queue.epoch = window.step, window.epoch
        self._last_reply = time.monotonic()
        self._is_stalled &= not queue.collect()
        jobs = (queue.accepted.get(sample.index) for sample in window.samples)
        return [
            queue.rewrite_of(job.index) if job and job.judged_epoch < window.epoch else sample
            for sample, job in zip(window.samples, jobs, strict=True)
        ]

    @property
    def quota(self) -> int:
        """The places in this step's batch that wait for rewrites."""
        return math.ceil(round(self.options.rewrite_share * self.window.places, 6))

    def send_rejected(self, decisions: Sequence[Decision]) -> None:
        """Faults first and the most doubtful of them first, then the easiest of the rows that are merely weak."""
        self._announce(decisions)
        named = [each for each in decisions if each.reason in self.options.reflect_on and each.reason != Reason.SUSPECT]
        for decision in sorted(named, key=_urgency):
            is_weak = decision.reason in _WANTS_HARDER_INSTRUCTION
            is_due = self._is_due(whole_run=is_weak, slack=2 * self.options.teacher_concurrency)
            if self.window.steps_left and is_due and self.queue.may_ask(decision.sample):
                self.queue.ask(decision, Phase.INSTRUCTION if is_weak else Phase.RESPONSE)

    def hold_suspects(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Send the most doubtful sound rows for review, as far as the budget reaches. They wait for the verdict."""
        held = {}
        if Reason.SUSPECT in self.options.reflect_on and not (self._is_stalled or self.queue.calls.is_down):
            for decision in self._askable(decisions):
                suspect = self.selector.hold(decision)
                if (
                    not self.queue.was_asked(decision.sample)
                    and self._is_due()
                    and self.queue.ask(suspect, Phase.RESPONSE)
                ):
                    held[decision] = suspect
        return [held.get(each, each) for each in decisions]

    def send_for_share(self, offered: Sequence[Decision], decisions: Sequence[Decision]) -> None:
        """Keep enough sound rows with the teacher to fill the share of this step and the next few."""
        is_papers_method = self.options.rewrite_share == 1 or Reason.OUTRANKED in self.options.reflect_on
        filled = self._filled(decisions)
        for decision in self._askable(offered):
            if self._wants_more(filled):
                sent = replace(decision, reason=Reason.OUTRANKED)
                if not (is_papers_method and self.queue.ask(sent, Phase.INSTRUCTION)):
                    self.queue.ask(sent, Phase.RESPONSE)

    def place_stand_ins(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Rewrites that stand in for their rows count towards the share, after those that wait to be judged."""
        size, placed = self.selector.size, []
        room = self.quota - sum(size(trial.old) for trial in self.queue.ready)
        for decision in decisions:
            fits = room > 0 and decision.is_kept and decision.sample.is_rewrite
            room -= fits * size(decision.sample)
            placed.append(replace(decision, has_place=True) if fits else decision)
        return placed

    def draw_ahead(self) -> list[Sample]:
        """Rows of a window to come, to offer the teacher now. Some can never be sent, so offers are counted."""
        later = (window for window in self._ahead if window.step > self.window.step)
        for window in islice(later, self.window.steps_per_epoch):
            samples = [
                each for each in window.samples if self._offers[each.index] < _MOST_OFFERS and self.queue.may_ask(each)
            ]
            for sample in samples:
                self._offers.add(sample.index)
            if samples:
                return samples
        self._has_rows_left = False
        return []

    def take_trials(self, decisions: Sequence[Decision]) -> list[Trial]:
        """No more than would fit if all were accepted, so that each is trained on in the step that accepts it."""
        ready, keeps_all = self.queue.ready, self.options.share_kept == 1
        if self.quota:
            room = self.quota - self._filled(decisions)
        else:  # where every sound row has a place, a rewrite waits for that of a faulty one
            room = self.window.places - self.selector.cost(
                each for each in decisions if each.has_place or (keeps_all and each.is_kept)
            )
        trials = []
        for trial in list(ready):
            is_overdue = not self.window.steps_left or self.window.step - trial.arrived >= _PATIENCE_STEPS
            if room > 0 or trial.job.holds_row or (keeps_all and is_overdue and not self.quota):
                ready.remove(trial)
                trials.append(trial)
                room -= self.selector.size(trial.new or trial.old)
        return trials

    def take_released(self) -> list[Sample]:
        released, self.queue.released = self.queue.released, []
        return released

    def next_move(self, decisions: Sequence[Decision]) -> Next:
        queue, filled = self.queue, self._filled(decisions)
        is_short = filled < self.quota
        if self._has_rows_left and self._wants_more(filled):
            return Next.DRAW_AHEAD
        held = [trial for trial in queue.open.values() if trial.job.holds_row]
        is_behind = len(held) > (len(self.window.samples) if self.window.steps_left else 0)
        if is_behind and (queue.calls.is_down or time.monotonic() - self._last_reply > self.options.teacher_final_wait):
            warn("The teacher isn't answering, so suspect rows are trained on without its review until it does.")
            self._is_stalled = True
            for trial in held:
                queue.release(trial)
            return Next.WAIT
        if not (is_behind or (is_short and (queue.ready or (queue.unanswered and not queue.calls.is_down)))):
            return Next.TRAIN
        if queue.collect(0 if is_short and queue.ready else min(_WAIT_SECONDS, self.options.teacher_final_wait or 1)):
            self._last_reply = time.monotonic()
        return Next.WAIT

    def take_in_hand(self, decisions: Sequence[Decision]) -> list[Sample]:
        """Accepted rewrites for the rest of the share, those least trained on first."""
        queue, present = self.queue, {each.sample.index for each in decisions if each.sample.is_rewrite}
        reused: list[Sample] = []
        filled = self._filled(decisions)
        if filled >= self.quota:
            return reused
        if not self._has_run_out and (why := self._why_no_more()):
            warn(f"{why} Training goes on with the {len(queue.accepted):,} rewrites in hand, and original rows.")
            self._has_run_out = True
        for index in sorted(
            queue.accepted.keys() - present, key=lambda index: (self.selector.times_trained[index], index)
        ):
            if filled >= self.quota:
                break
            reused.append(queue.rewrite_of(index))
            filled += self.selector.size(reused[-1])
        return reused

    def _filled(self, decisions: Sequence[Decision]) -> int:
        """The places that rewrites have so far."""
        return self.selector.cost(each for each in decisions if each.has_place and each.sample.is_rewrite)

    def _askable(self, decisions: Sequence[Decision]) -> list[Decision]:
        """The sound rows that the teacher could be asked about, the most doubtful first."""
        sound = (each for each in decisions if each.reason == Reason.SELECTED and not each.sample.is_rewrite)
        return sorted(
            (each for each in sound if self.queue.may_ask(each.sample)), key=lambda each: -each.candidate.doubt
        )

    def _is_due(self, whole_run: bool = False, slack: int = 0) -> bool:
        """The budget is spread evenly. Faults get it within the first epoch, in which every row shows them."""
        window, budget = self.window, self.options.teacher_max_calls
        steps = window.steps if whole_run else min(window.steps, window.steps_per_epoch)
        due = max(slack, math.ceil(budget * window.step / max(1, steps - 1)))
        return due >= budget or self.queue.committed < due

    def _wants_more(self, filled: int) -> bool:
        queue = self.queue
        if not self.quota or queue.calls.is_down or queue.committed >= self.options.teacher_max_calls:
            return False
        row = self.window.places / max(1, len(self.window.samples) * self.options.share_kept)  # its places
        chance = max(0.1, (queue.funnel["accepted"] + 1) / (queue.funnel["judged"] + 1))
        expected = filled + row * chance * len(queue.open)
        if queue.unanswered >= queue.calls.capacity // 2:
            return False
        if expected + row * len(queue.accepted) - filled < self.quota:  # not even one batch can be filled yet
            return True
        return expected < self.quota * (1 + min(_STEPS_AHEAD, self.window.steps_left)) and self._is_due(whole_run=True)

    def _why_no_more(self) -> str | None:
        calls = self.queue.calls
        if calls.is_down:
            return f"The teacher is down. {calls.down_because}"
        if not calls.reading()["budget_left"]:
            return "The budget of `teacher_max_calls` has run out."
        return None if self._has_rows_left else "The teacher has seen every row."

    def _announce(self, decisions: Sequence[Decision]) -> None:
        if self._has_announced:
            return
        self._has_announced, window = True, self.window
        requests = [request_for(each.sample, each.candidate.scores, Phase.RESPONSE, each.reason) for each in decisions]
        questions = [self.queue.teacher.question(request) for request in requests[:16] if request]
        self.queue.calls.announce(
            questions, min(self.options.teacher_max_calls, 2 * len(window.samples) * window.steps)
        )
        if self.quota:
            say(f"{self.options.rewrite_share:.0%} of each batch waits for accepted rewrites.")


def _urgency(decision: Decision) -> tuple[bool, float]:
    is_weak = decision.reason in _WANTS_HARDER_INSTRUCTION
    return is_weak, (decision.candidate.scores.ifd or 0.0) if is_weak else -decision.candidate.doubt
