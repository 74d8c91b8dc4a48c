"""Calls to a back end: in the background, within a budget, and never made twice."""

import os
import time
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from threading import Condition, Event, Thread
from typing import Any, Self

from srt.console import say
from srt.digest import digest
from srt.reflection.protocol import FAILED, OVER_BUDGET, Backend, Reply
from srt.reflection.store import Store

KEY_VARIABLE = "SRT_TEACHER_API_KEY"
_FAILURES_BEFORE_GIVING_UP = 20


@dataclass
class _Call:
    key: str
    question: Any
    priority: tuple
    tickets: list[Any] = field(default_factory=list)


def describe_error(error: BaseException) -> str:
    """Servers and libraries quote what they were sent, so the key is taken out."""
    message, key = f"{type(error).__name__}: {error}", os.environ.get(KEY_VARIABLE, "").strip()
    return (message.replace(key, "***") if key else message)[:500]


class Dispatcher:
    """Its threads are daemons, so a teacher that hangs can't keep the process alive."""

    def __init__(self, backend: Backend, store: Store, budget: int) -> None:
        self.backend, self.store, self.budget = backend, store, budget
        self.capacity = max(256, 8 * backend.workers * backend.batch_size)
        self.down_because: str | None = None
        self._waiting: list[_Call] = []
        self._open: dict[str, _Call] = {}  # waiting or in flight
        self._finished: list[tuple[Any, Reply]] = []
        self._failure: Exception | None = None
        self._changed, self._stop = Condition(), Event()
        self._threads = [Thread(target=self._work, daemon=True) for _ in range(backend.workers)]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    @property
    def is_down(self) -> bool:
        """Whether the teacher has failed for so long, or so finally, that waiting is pointless. See `down_because`."""
        return self.down_because is not None

    def reading(self) -> dict[str, int]:
        """What the run has spent, over all its resumes."""
        calls, tokens = self.store.spending()
        left = max(0, self.budget - calls)
        return {"calls": calls, "tokens": tokens, "input_tokens": 0, "output_tokens": 0, "budget_left": left}

    def announce(self, questions: Sequence[Any], calls: int) -> None:
        """Say what about `calls` questions will cost, from a few that are like them."""
        say(f"Expect up to {min(calls, self.reading()['budget_left']):,} calls.")

    def has_room(self, question: Any, is_urgent: bool) -> bool:
        """Whether it is worth submitting. Half of the queue is kept for urgent questions, of priority 0."""
        room = self.capacity if is_urgent else self.capacity // 2
        with self._changed:
            if self._stop.is_set() or len(self._waiting) + len(self._finished) >= room:
                return False
            ahead = sum(not is_urgent or call.priority[0] == 0 for call in self._waiting)
        return ahead < self.budget - self.store.spending()[0] or self.store.reply(self._key(question)) is not None

    def submit(self, ticket: Any, question: Any, priority: tuple = (0,)) -> None:
        """The lowest priority goes first. `collect` gives the ticket back with the reply."""
        key = self._key(question)
        with self._changed:
            if reply := self.store.reply(key):
                self._finished.append((ticket, reply))
                return
            if key not in self._open:
                self._open[key] = _Call(key, question, priority)
                insort(self._waiting, self._open[key], key=lambda call: call.priority)
            self._open[key].tickets.append(ticket)
            self._changed.notify_all()

    def collect(self, wait: bool = False, timeout: float | None = None) -> list[tuple[Any, Reply]]:
        """The replies that have come. With `wait`, block until there is one, none is awaited, or `timeout` is up."""
        with self._changed:
            self._changed.wait_for(lambda: not wait or self._finished or not self._open or self._failure, timeout)
            if self._failure:
                raise self._failure
            finished, self._finished = self._finished, []
        return finished

    def answer_all(self, questions: Sequence[Any]) -> Iterator[tuple[int, Reply]]:
        """For commands that can wait: each question's place and its reply, as they arrive."""
        submitted = answered = failures = 0
        while answered < len(questions):
            while submitted < min(len(questions), answered + self.capacity):
                self.submit(submitted, questions[submitted])
                submitted += 1
            for place, reply in self.collect(wait=True):
                answered += 1
                failures = failures + 1 if reply.status == FAILED else 0
                if failures >= _FAILURES_BEFORE_GIVING_UP:
                    raise ConnectionError(f"The teacher keeps failing ({reply.text}). Its replies so far are stored.")
                yield place, reply

    def close(self, wait: float = 0.0) -> None:
        """Start no more calls, and give those in flight `wait` seconds to be stored."""
        with self._changed:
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

    def _key(self, question: Any) -> str:
        return digest(self.backend.cache_key(question))

    def _work(self) -> None:
        try:
            while calls := self._next_calls():
                paid = [call for call in calls if self.store.charge_call(self.budget)]
                replies = self._answer(paid) + [Reply(status=OVER_BUDGET)] * (len(calls) - len(paid))
                for call, reply in zip(calls, replies, strict=True):
                    if reply.status not in (FAILED, OVER_BUDGET):
                        self.store.save_reply(call.key, reply)
                    with self._changed:
                        self._finished += [(ticket, reply) for ticket in self._open.pop(call.key).tickets]
                        self._changed.notify_all()
        except Exception as error:  # replies can't be stored, so no more must be paid for
            with self._changed:
                self._failure = error
                self._stop.set()
                self._changed.notify_all()

    def _next_calls(self) -> list[_Call]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stop.is_set())
        if self.backend.batch_size > 1:
            self._stop.wait(0.05)  # the rest of the window is on its way
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stop.is_set())
            calls = [] if self._stop.is_set() else self._waiting[: self.backend.batch_size]
            del self._waiting[: len(calls)]
        return calls

    def _answer(self, calls: list[_Call]) -> list[Reply]:
        started = time.monotonic()
        try:
            replies = self.backend.answer([call.question for call in calls], self._stop) if calls else []
        except Exception as error:
            replies = [Reply(describe_error(error), FAILED)] * len(calls)
        return [replace(reply, seconds=time.monotonic() - started) for reply in replies]
