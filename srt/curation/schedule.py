"""What a step does about the teacher, and when it waits. It runs on the main rank only."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from srt.console import say, warn
from srt.curation.asking import Asker
from srt.curation.batch import REWRITTEN, Batch
from srt.curation.jobs import Trial
from srt.curation.queue import RewriteQueue
from srt.curation.window import Window
from srt.data.sample import Sample
from srt.options import CurationOptions, Reason
from srt.selection.decision import Decision
from srt.selection.selector import Selector

_PATIENCE_STEPS = 16  # that a rewrite waits for a free place, before it joins a full batch
_WAIT_SECONDS = 5.0  # at a time, so that the other ranks never time out
_SILENCE_BEFORE_SAYING = 60.0
_LONGEST_SILENCE = 600.0  # that a share waits through. A local teacher can take minutes over one batch


@dataclass(frozen=True)
class Errand:
    """What all ranks are to read next. While the step waits for the teacher, that is nothing."""

    ahead: Sequence[Sample] = ()  # rows of a later step, to offer the teacher now
    released: Sequence[Sample] = ()  # suspect rows that are back unchanged
    trials: Sequence[Trial] = ()  # new rewrites
    reused: Sequence[Sample] = ()  # rewrites that an earlier step accepted


class Schedule:
    def __init__(
        self, queue: RewriteQueue, options: CurationOptions, selector: Selector, ahead: Iterator[Window]
    ) -> None:
        self.queue, self.options, self.selector = queue, options, selector
        self.asker = Asker(queue, options, selector, ahead)
        self._reviews = Reason.SUSPECT in options.reflect_on
        self._finishes_rows = options.rewrite_share == 1  # the paper trains only on what has been through both phases
        self._last_reply = time.monotonic()
        self._has_announced = False
        self._said: set[str] = set()

    def draw(self, window: Window) -> list[Sample]:
        """The window's rows. One whose rewrite was accepted in an earlier epoch is replaced by it."""
        queue, self.window = self.queue, window
        queue.step, queue.epoch = window.step, window.epoch
        queue.collect()
        jobs = (queue.accepted.get(sample.index) for sample in window.samples)
        return [
            queue.rewrite_of(job.index) if job and job.judged_epoch < window.epoch else sample
            for sample, job in zip(window.samples, jobs, strict=True)
        ]

    def open_batch(self, decisions: Sequence[Decision]) -> None:
        """Send the window's faulty and suspect rows."""
        self.batch, self._last_reply = Batch(self.window, decisions, self.options, self.selector), time.monotonic()
        if not self._has_announced:
            self.asker.announce(self.batch)
            self._has_announced = True
        if self.window.steps_left or self._reviews:
            self.asker.send_rejected(decisions, self.batch)
        if self._reviews:
            self.asker.hold_suspects(self.batch)

    def next_errand(self) -> Errand | None:
        """None once the batch is as full as it will get. The teacher is given its work first, to do meanwhile."""
        queue, batch = self.queue, self.batch
        batch.drop_outdated(queue.accepted, queue.corrected)
        self.asker.send_for_share(batch)
        if ahead := self.asker.draw_ahead(batch):
            return Errand(ahead=ahead)
        if released := self._take_released():
            return Errand(released=released)
        if trials := self._take_trials():
            return Errand(trials=trials)
        batch.place_drawn_rewrites()
        if drafts := self._take_final_drafts():
            return Errand(reused=drafts)
        if not queue.is_teacher_away and (self._awaits_verdicts() or self._awaits_rewrites()):
            self._wait()
            return Errand()
        if reused := self._least_trained():
            return Errand(reused=reused)
        return None

    def placed(self, rewrite: Decision) -> Decision:
        """A new instruction may have to wait for the better answer that has just been asked for."""
        if rewrite.is_kept and self._is_unfinished(rewrite.sample.index):
            return rewrite.rejected(Reason.OUTRANKED, REWRITTEN)
        return rewrite

    def close_batch(self) -> list[Decision]:
        self.batch.make_way(self.queue.open)
        self._explain_shortage()
        return self.batch.decisions

    def send_rejected(self, decisions: Sequence[Decision]) -> None:
        """Those that the step's ranking and training pass have rejected since."""
        if self.window.steps_left:
            self.asker.send_rejected(decisions, self.batch)

    def _held(self) -> list[Trial]:
        return [trial for trial in self.queue.open.values() if trial.job.holds_row]

    def _take_released(self) -> list[Sample]:
        queue = self.queue
        if queue.is_teacher_away:
            for trial in self._held():
                if trial.new is None:
                    self._warn_once("The teacher isn't answering, so suspect rows go unreviewed until it does.")
                    queue.release(trial)
        released, queue.released = queue.released, []
        return released

    def _take_trials(self) -> list[Trial]:
        """No more than would fit if all were accepted, so that none lacks a place in the step that accepts it."""
        window, room, trials = self.window, self.batch.room, []
        for trial in list(self.queue.ready):
            is_overdue = not window.steps_left or window.step - trial.arrived >= _PATIENCE_STEPS
            if room > 0 or trial.job.holds_row or (is_overdue and self.batch.keeps_every_row):
                self.queue.ready.remove(trial)
                trials.append(trial)
                room -= self.selector.size(trial.new or trial.old)
        return trials

    def _take_final_drafts(self) -> list[Sample]:
        """New instructions that got no better answer. They are new rewrites, so the share doesn't wait for others."""
        queue = self.queue
        if not (self._finishes_rows and queue.drafts and self.batch.shortfall > 0):
            return []
        final = (queue.drafts & self._reusable()) - queue.open.keys()
        drafts = self._enough(sorted(index for index in final if not self.selector.times_trained[index]))
        queue.drafts -= {each.index for each in drafts}
        return drafts

    def _awaits_verdicts(self) -> bool:
        """The teacher may fall one window behind with its reviews. The last step waits for every reply."""
        if self.window.steps_left:
            return len(self._held()) > len(self.window.samples)
        return self._reviews and self.queue.unanswered > 0

    def _awaits_rewrites(self) -> bool:
        """Where the budget's pace makes reuse certain, what this step has asked for is left to the next."""
        queue, batch, window = self.queue, self.batch, self.window
        if batch.shortfall <= 0:
            return False
        if window.steps_left and not self.asker.may_pay_for_share(batch) and self._can_fill_by_reuse():
            return any(trial.job.step < window.step for trial in queue.open.values())
        return bool(queue.open)

    def _wait(self) -> None:
        patience = max(self.options.teacher_final_wait, _LONGEST_SILENCE if self.batch.quota else _WAIT_SECONDS)
        if self.queue.collect(_WAIT_SECONDS):
            self._last_reply = time.monotonic()
        elif (silence := time.monotonic() - self._last_reply) >= patience:
            self.queue.is_silent = True
            self._warn_once(
                f"The teacher gave no reply in {patience:.0f} s. To wait longer, raise `teacher_final_wait`."
            )
        elif silence >= _SILENCE_BEFORE_SAYING:
            self._warn_once(f"Training is waiting for the teacher, and will go on after {patience:.0f} s of silence.")

    def _reusable(self) -> set[int]:
        """The rows whose accepted rewrite isn't yet in the batch. One that lost or made way doesn't count."""
        rewrites = (each for each in self.batch.decisions if each.sample.is_rewrite)
        present = {
            each.sample.index for each in rewrites if each.reason != Reason.NOT_IMPROVED and each.cause != REWRITTEN
        }
        return self.queue.accepted.keys() - present

    def _can_fill_by_reuse(self) -> bool:
        return len(self._reusable()) * self.batch.usual_row >= self.batch.shortfall

    def _least_trained(self) -> list[Sample]:
        """Accepted rewrites for the rest of the share."""
        indices = sorted(self._reusable()) if self.batch.shortfall > 0 else []
        random.Random(self.window.step).shuffle(indices)  # or the same ones would always share a batch
        return self._enough(
            sorted(indices, key=lambda each: (self._is_unfinished(each), self.selector.times_trained[each]))
        )

    def _is_unfinished(self, index: int) -> bool:
        return self._finishes_rows and index in self.queue.drafts and index in self.queue.open

    def _enough(self, indices: Sequence[int]) -> list[Sample]:
        """The accepted rewrites of the first of these rows, up to the share."""
        shortfall, rewrites = self.batch.shortfall, []
        for index in indices:
            rewrites.append(self.queue.rewrite_of(index))
            shortfall -= self.selector.size(rewrites[-1])
            if shortfall <= 0:
                break
        return rewrites

    def _explain_shortage(self) -> None:
        queue, calls = self.queue, self.queue.calls
        if calls.is_down:
            why = "The teacher is down."
        elif not (queue.unanswered or calls.reading()["budget_left"]):
            why = "The budget of `teacher_max_calls` has run out."
        elif self.batch.shortfall > 0 and not queue.is_silent:
            why = "The teacher has no more rows to rewrite."
        else:
            return
        if why in self._said:
            return
        self._said.add(why)
        in_hand = f" with the {len(queue.accepted):,} rewrites in hand, and original rows where those are too few"
        tell = warn if self.batch.quota or calls.is_down else say
        tell(f"{why} Training goes on{in_hand if self.batch.quota else ''}. {calls.down_because or ''}".strip())

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
