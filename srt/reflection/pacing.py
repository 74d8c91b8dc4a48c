"""When the next call may go: under a rate cap, and through an outage."""

import time

from srt.console import say
from srt.reflection.protocol import Unavailable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
_PATIENCE = 300.0  # seconds of pauses in one outage, after which the teacher counts as down
_FEW = 2
_ROUNDS_BEFORE_SAYING = 5
_FAILURES_BEFORE_DOWN = 20


class Pacer:
    """One clock for all of a dispatcher's threads, which use it under their lock.

    A teacher that is down is still tried now and then, since a long run can outlast an outage.
    """

    def __init__(self, calls_per_minute: int) -> None:
        self.down_because: str | None = None
        self._interval = 60 / calls_per_minute if calls_per_minute else 0.0
        self._next_slot = self._asked_until = self._paused_until = 0.0
        self._round_began = self._last_good_call = 0.0
        self._rounds = self._failures = 0
        self._pause = self._paused = 0.0
        self._turned_away: set[str] = set()  # the keys of questions, since the last answer

    def seconds_to_wait(self, key: str) -> float:
        """While only a question or two have been turned away, the fault may be theirs, so no other is held up."""
        is_paused = key in self._turned_away or len(self._turned_away) > _FEW or self.down_because
        return max(self._next_slot, self._asked_until, self._paused_until if is_paused else 0) - time.monotonic()

    def has_answered_since(self, moment: float) -> bool:
        """Whether a call that was sent after `moment` has been answered."""
        return self._last_good_call > moment

    def note_sent(self, calls: int) -> None:
        now = time.monotonic()
        self._next_slot = now + calls * self._interval
        if self.down_because:
            self._paused_until = now + _LONGEST_PAUSE

    def note_answer(self, sent: float) -> None:
        self._last_good_call = max(self._last_good_call, sent)
        if sent < self._round_began:  # it was on its way before the trouble, so it doesn't show that it is over
            return
        if self.down_because or self._rounds >= _ROUNDS_BEFORE_SAYING:
            say("The teacher is answering again.")
        self.down_because, self._rounds, self._failures = None, 0, 0
        self._pause = self._paused = self._paused_until = 0.0
        self._turned_away.clear()

    def note_failure(self, cause: str) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_BEFORE_DOWN:
            self.down_because = f"Its last {self._failures} calls failed. {cause}"

    def forget_failures(self) -> None:
        self._failures = 0

    def note_retry_after(self, seconds: float) -> None:
        self._asked_until = max(self._asked_until, time.monotonic() + seconds)

    def note_outage(self, error: Unavailable, key: str, sent: float) -> None:
        self._turned_away.add(key)
        if error.is_final:
            self.down_because = error.cause
        if sent < self._round_began:  # calls that fail together make one round
            return
        self._round_began = time.monotonic()
        self._rounds += 1
        self._paused_until = max(self._paused_until, self._round_began + self._pause)
        self._paused += max(self._pause, error.retry_after, self._round_began - sent)
        # The first round has no pause, since the fault may be one question's.
        self._pause = min(_LONGEST_PAUSE, max(_FIRST_PAUSE, 2 * self._pause))
        if self._rounds == _ROUNDS_BEFORE_SAYING:
            say(f"The teacher isn't taking calls, so they are paused, at no cost to the budget. {error}")
        if self._paused > _PATIENCE and not error.is_final:
            self.down_because = f"It has taken no calls for over {_PATIENCE:.0f} seconds. {error}"
