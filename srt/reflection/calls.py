"""Calls to a back end: in the background, within a budget, and never paid for twice."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from threading import Condition, Event, Thread
from typing import Generic, Self, TypeVar

from srt.console import say
from srt.digest import digest
from srt.reflection.keys import describe_error
from srt.reflection.pacing import Pacer
from srt.reflection.protocol import AnyQuestion, Backend, Reply, Unavailable, Verdict
from srt.reflection.store import Store

Ticket = TypeVar("Ticket")
Priority = tuple[float, ...]

_TRIES = 8  # after which a call is handed back, since a lone bad question can't be told from an outage
_STRIKES = 4  # errors that a question may cause while others are answered


@dataclass(eq=False)
class _Call(Generic[Ticket]):
    key: str
    question: AnyQuestion
    priority: Priority
    tickets: list[Ticket] = field(default_factory=list)
    tries: int = 0
    strikes: int = 0
    last_turned_away: float = 0.0


class Dispatcher(Generic[Ticket]):
    """Its threads are daemons, so a teacher that hangs can't keep the process alive."""

    def __init__(self, backend: Backend, store: Store, budget: int, calls_per_minute: int = 0) -> None:
        self.backend, self.store, self.budget = backend, store, budget
        self.capacity = max(256, 8 * backend.workers * backend.batch_size)
        self._pacer = Pacer(calls_per_minute)
        self._waiting: list[_Call[Ticket]] = []
        self._open: dict[str, _Call[Ticket]] = {}  # waiting or in flight
        self._finished: list[tuple[Ticket, Reply]] = []
        self._failure: Exception | None = None
        self._is_closing = False
        self._changed, self._stop = Condition(), Event()
        self._threads = [Thread(target=self._work, daemon=True) for _ in range(backend.workers)]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_down(self) -> bool:
        """Whether the teacher has failed for so long, or so finally, that waiting for it is pointless.

        Questions stay in the queue, and this turns false again if one is answered.
        """
        return self.down_because is not None

    @property
    def down_because(self) -> str | None:
        return self._pacer.down_because

    def reading(self) -> dict[str, int]:
        """What the run has spent, over all its resumes. Calls in flight are counted."""
        return self.store.ledger() | {"budget_left": self._budget_left()}

    def committed(self) -> int:
        """The calls that have been made, and those that wait to be."""
        with self._changed:
            return self.store.spending()[0] + len(self._waiting)

    def has_reply(self, question: AnyQuestion) -> bool:
        return self._stored(question) is not None

    def announce(self, questions: Sequence[AnyQuestion], calls: int) -> None:
        """Say what `calls` questions will cost, from a few that are like them."""
        affordable = min(calls, self._budget_left())
        message = f"Expect up to {affordable:,} calls"
        estimates = [self.backend.token_estimate(question) for question in questions] or [(0, 0)]
        read, written = (round(affordable * fmean(side)) for side in zip(*estimates, strict=True))
        if read:
            message += f", with about {read:,} input tokens and at most {written:,} output tokens"
        if affordable < calls:
            message += f". That is all that `teacher_max_calls` leaves, of the {calls:,} that could be used"
        say(f"{message}. Stored replies cost nothing.")

    def has_room(self, question: AnyQuestion, is_urgent: bool) -> bool:
        """Whether it is worth submitting. Half of the queue is kept for urgent questions, of priority 0."""
        room = self.capacity if is_urgent else self.capacity // 2
        with self._changed:
            if self._stop.is_set() or len(self._waiting) + len(self._finished) >= room:
                return False
            ahead = sum(not is_urgent or call.priority[0] == 0 for call in self._waiting)
            return ahead < self._budget_left() or self.has_reply(question)

    def submit(self, ticket: Ticket, question: AnyQuestion, priority: Priority = (0,)) -> None:
        """The lowest priority goes first. `collect` gives the ticket back with the reply."""
        key = digest(self.backend.cache_keys(question)[0])
        with self._changed:
            if reply := self._stored(question):
                self._finished.append((ticket, reply))
                return
            if key not in self._open:
                self._open[key] = _Call(key, question, priority)
                self._waiting.append(self._open[key])
            self._open[key].tickets.append(ticket)
            self._changed.notify_all()

    def collect(self, wait: bool = False, timeout: float | None = None) -> list[tuple[Ticket, Reply]]:
        """The replies that have come. With `wait`, block until there is one, none can be expected, or time is up."""
        with self._changed:
            if wait:
                self._changed.wait_for(
                    lambda: self._finished or not self._open or self._failure or self.is_down, timeout
                )
            if self._failure:
                raise self._failure
            finished, self._finished = self._finished, []
        return finished

    def answer_all(self: "Dispatcher[int]", questions: Sequence[AnyQuestion]) -> Iterator[tuple[int, Reply]]:
        """For commands that can wait: each question's place and its reply, as they arrive."""
        # On a rerun, questions that always fail are the only ones sent, and must not add up to a teacher that is down.
        self._pacer.forget_failures()
        submitted = answered = 0
        while answered < len(questions):
            while submitted < min(len(questions), answered + self.capacity):
                self.submit(submitted, questions[submitted])
                submitted += 1
            arrivals = self.collect(wait=True)
            if cause := self.down_because:
                raise ConnectionError(f"The teacher is down. {cause} Its replies so far are stored: run this again.")
            answered += len(arrivals)
            yield from arrivals

    def close(self, wait: float = 0.0) -> None:
        """Start no more calls, and give those in flight `wait` seconds to be stored. Those unsent get no reply."""
        with self._changed:
            self._is_closing = True
            for call in self._waiting:
                del self._open[call.key]
            self._waiting.clear()
            self._changed.wait_for(lambda: not self._open or self._failure, timeout=wait)
            self._stop.set()
            self._changed.notify_all()
        # A thread that is inside torch when Python exits aborts the process. A local teacher stops at its next token.
        deadline = time.monotonic() + self.backend.seconds_to_stop
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _budget_left(self) -> int:
        return max(0, self.budget - self.store.spending()[0])

    def _stored(self, question: AnyQuestion) -> Reply | None:
        return next(filter(None, (self.store.reply(digest(key)) for key in self.backend.cache_keys(question))), None)

    def _work(self) -> None:
        try:
            while calls := self._next_calls():
                self._make(calls)
        except Exception as error:  # replies can't be stored, so no more must be paid for
            with self._changed:
                self._failure = error
                self._stop.set()
                self._changed.notify_all()

    def _next_calls(self) -> list[_Call[Ticket]]:
        """Block until there are calls that may go, and charge for them. There are none once it has stopped."""
        if self.backend.batch_size > 1:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._stop.is_set())
            self._stop.wait(0.05)  # the rest of the batch is on its way
        with self._changed:
            while not self._stop.is_set():
                if not self._waiting:
                    self._changed.wait()
                elif not self._budget_left():
                    self._await_refund()
                elif (seconds := min(self._pacer.seconds_to_wait(call.key) for call in self._waiting)) > 0:
                    self._changed.wait(min(seconds, 60))
                elif calls := self._take_batch():
                    return calls
        return []

    def _await_refund(self) -> None:
        """The budget is spent only once no call is in flight, since one that is turned away gives its share back."""
        if len(self._open) > len(self._waiting):
            self._changed.wait()
            return
        while self._waiting:
            self._finish(self._waiting.pop(0), Reply(status=Verdict.OVER_BUDGET))

    def _turn(self, call: _Call[Ticket]) -> tuple[int, Priority]:
        """One that was turned away lets others try first. If they are answered, the fault may be its own."""
        return 0 if self._pacer.has_answered_since(call.last_turned_away) else call.tries, call.priority

    def _take_batch(self) -> list[_Call[Ticket]]:
        ready = sorted((call for call in self._waiting if self._pacer.seconds_to_wait(call.key) <= 0), key=self._turn)
        calls = [call for call in ready[: self.backend.batch_size] if self.store.charge_call(self.budget)]
        self._waiting = [call for call in self._waiting if call not in calls]
        self._pacer.note_sent(len(calls))
        return calls

    def _make(self, calls: list[_Call[Ticket]]) -> None:
        sent = time.monotonic()
        try:
            replies = self.backend.answer([call.question for call in calls], self._stop)
        except Unavailable as error:
            with self._changed:
                for call in calls:
                    self._put_back(call, error, sent)
                self._changed.notify_all()
            return
        except Exception as error:
            replies = [Reply(describe_error(error), Verdict.FAILED)] * len(calls)
        for call, reply in zip(calls, replies, strict=True):
            self.store.save_reply(call.key, reply)
            with self._changed:
                if not reply.is_charged:
                    self.store.refund_call()
                if reply.status == Verdict.FAILED:
                    self._pacer.note_failure(reply.text)
                else:
                    self._pacer.note_answer(sent)
                self._finish(call, replace(reply, seconds=time.monotonic() - sent))

    def _put_back(self, call: _Call[Ticket], error: Unavailable, sent: float) -> None:
        """Queue a call that wasn't taken again, unless its own question seems to be the trouble."""
        self.store.refund_call()
        self._pacer.note_retry_after(error.retry_after)
        others_get_through = call.tries > 0 and self._pacer.has_answered_since(call.last_turned_away)
        if error.may_be_the_question and (others_get_through or call.strikes):
            call.strikes += 1
        else:
            self._pacer.note_outage(error, call.key, sent)
        call.tries, call.last_turned_away = call.tries + 1, time.monotonic()
        if call.strikes >= _STRIKES:
            self._finish(call, Reply(error.cause, Verdict.FAILED, is_charged=False))
        elif self._is_closing:
            del self._open[call.key]
        elif call.tries >= _TRIES and not self.is_down:
            self._finish(call, Reply(error.cause, Verdict.UNREACHABLE, is_charged=False))
        else:
            self._waiting.append(call)

    def _finish(self, call: _Call[Ticket], reply: Reply) -> None:
        self._finished += [(ticket, reply) for ticket in self._open.pop(call.key).tickets]
        self._changed.notify_all()
