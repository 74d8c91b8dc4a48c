"""What a teacher is asked, and what it answers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any, Literal, NamedTuple, Protocol

from srt.data.sample import Message, Row

Phase = Literal["instruction", "response"]


@dataclass(frozen=True)
class Request:
    """A rejected row. `instruction` and `response` are its last exchange, which is the part to rewrite."""

    instruction: str
    response: str
    messages: list[Message]
    row: Row
    index: int
    reason: str
    ifd: float | None
    rifd: float | None
    phase: Phase


@dataclass(frozen=True)
class Rewrite:
    response: str
    instruction: str | None = None


TeacherFunction = Callable[[Request], Rewrite | Awaitable[Rewrite | None] | None]
RewriteCheck = Callable[[Request, Rewrite], bool]

ANSWERED = "answered"
FAILED = "failed"
OVER_BUDGET = "over_budget"


class Part(NamedTuple):
    """A tagged part of a reply, and how to ask for it alone. With no `request`, the part before opens a new chat."""

    tag: str
    request: str | None = None
    lead_in: str = ""


@dataclass(frozen=True)
class Question:
    """A prompt for a chat model, and the parts that should follow its critique.

    A local model's turn is started for it with the `lead_in`. Left to itself, a small one copies the prompt.
    """

    text: str
    parts: tuple[Part, ...]
    lead_in: str = ""


@dataclass
class Reply:
    text: str = ""
    status: str = ANSWERED  # or: declined, empty, refused, cut_off, malformed, failed, over_budget
    tokens: int = 0
    seconds: float = 0.0
    cached: bool = False


class Backend(Protocol):
    """Something that answers questions. Each of `workers` threads hands it up to `batch_size` at a time."""

    description: str
    workers: int
    batch_size: int
    seconds_to_stop: float  # how long `answer` may go on once `stop` is set, if it heeds that at all

    def cache_key(self, question: Any) -> list:
        """All that the reply depends on, as JSON values."""

    def answer(self, questions: Sequence[Any], stop: Event) -> list[Reply]: ...
