"""What a teacher is asked, and what it answers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from threading import Event
from typing import Any, NamedTuple, Protocol

from srt.data.sample import Message, Row


class Phase(StrEnum):
    """The side of a row that the teacher is asked to improve."""

    INSTRUCTION = auto()
    RESPONSE = auto()


class Verdict(StrEnum):
    """What became of a question, from the teacher's reply to the student's decision."""

    # The reply
    ANSWERED = auto()
    DECLINED = auto()  # the old answer needs no change
    EMPTY = auto()
    REFUSED = auto()
    CUT_OFF = auto()
    MALFORMED = auto()
    FAILED = auto()
    # No reply was bought, so the row can be asked about again
    OVER_BUDGET = auto()
    UNREACHABLE = auto()  # the teacher was down
    # The rewrite's form
    SPECIAL_TOKEN = auto()
    CHANGED_LANGUAGE = auto()
    INVALID_JSON = auto()
    CHANGED_TAGS = auto()
    FAILED_CHECK = auto()
    TOO_LONG = auto()
    UNUSABLE = auto()  # the rewritten row can't be encoded or scored
    # The student's decision
    MISALIGNED = auto()
    NOT_IMPROVED = auto()
    ACCEPTED = auto()
    # It was never judged
    UNUSED = auto()
    WITHDRAWN = auto()

    @property
    def is_unsent(self) -> bool:
        """Whether the teacher never took the question, which then cost no call and should cost no attempt."""
        return self in (Verdict.OVER_BUDGET, Verdict.UNREACHABLE)

    @property
    def is_fault(self) -> bool:
        """Whether a call was spent on a reply that holds neither a rewrite nor a decision."""
        return self in (Verdict.FAILED, Verdict.EMPTY, Verdict.REFUSED, Verdict.CUT_OFF, Verdict.MALFORMED)


@dataclass(frozen=True)
class Request:
    """A row for the teacher. `instruction` and `response` are its last exchange, which is the part to rewrite.

    `reason` says why it is sent: a word from `reflect_on`, such as `misaligned`, `suspect`, `vetoed` or `unscorable`.
    An unscorable row has no `ifd` or `rifd`, and its `response` may be empty.
    """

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
    """A new answer, with its new instruction in that phase. `corrects` says that the old answer is wrong."""

    response: str
    instruction: str | None = None
    corrects: bool = False

    def __post_init__(self) -> None:
        if not self.corrects:  # goes when Reflector.begin no longer unpacks vars(rewrite) into Encoder.rewritten
            del vars(self)["corrects"]


TeacherFunction = Callable[[Request], Rewrite | Awaitable[Rewrite | None] | None]
RewriteCheck = Callable[[Request, Rewrite], bool]

ANSWERED, FAILED, OVER_BUDGET = Verdict.ANSWERED, Verdict.FAILED, Verdict.OVER_BUDGET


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
    status: Verdict = Verdict.ANSWERED
    tokens: int = 0  # in all; some servers don't count the two kinds apart
    input_tokens: int = 0
    output_tokens: int = 0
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
