"""What a teacher is asked, and what it answers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from threading import Event
from typing import NamedTuple, Protocol, TypeVar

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
    def is_transient(self) -> bool:
        """Whether the same question could fare better next time. Such a reply is not stored."""
        return self.is_unsent or self in (Verdict.FAILED, Verdict.EMPTY)

    @property
    def is_fault(self) -> bool:
        """Whether a call was spent on a reply that holds neither a rewrite nor a decision."""
        return self in (Verdict.FAILED, Verdict.EMPTY, Verdict.REFUSED, Verdict.CUT_OFF, Verdict.MALFORMED)


@dataclass(frozen=True)
class Request:
    """A row for the teacher. Its last exchange is the part to rewrite.

    Attributes:
        instruction: The user's last turn.
        response: The answer to it, which may be empty in an unscorable row.
        messages: The whole conversation.
        row: The row, with all its columns.
        index: Its place in the data, from 0.
        reason: Why it is sent: a word from `reflect_on`, such as `misaligned` or `suspect`.
        ifd: Its IFD, or None if it is unscorable.
        rifd: Its r-IFD, likewise.
        phase: `response` asks for a better answer, and `instruction` for a harder instruction with its answer.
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
    """What a teacher returns for a row.

    Attributes:
        response: The new answer.
        instruction: The new instruction, in that phase.
        corrects: Whether the old answer is wrong. It is then never trained on, and the new one need not lower r-IFD.
    """

    response: str
    instruction: str | None = None
    corrects: bool = False


TeacherFunction = Callable[[Request], Rewrite | Awaitable[Rewrite | None] | None]
RewriteCheck = Callable[[Request, Rewrite], bool]


class Part(NamedTuple):
    """A tagged part of a reply, and how to ask for it alone. With no `request`, the part before opens a new chat."""

    tag: str
    request: str | None = None
    lead_in: str = ""
    choices: tuple[str, ...] = ()  # where the part is one word of a few
    field: str = "assistant_reply"  # its name in a JSON reply

    def tagged(self, text: str) -> str:
        return f"{self.tag} {text} [End]\n"


@dataclass(frozen=True)
class Question:
    """A prompt for a chat model, and the parts that should follow its critique.

    Attributes:
        text: The prompt, which asks for the parts between tags.
        parts: What the reply must hold, in order.
        lead_in: The first words of a local model's critique. Left to itself, a small one copies the prompt.
        text_for_json: The prompt for a server that can hold its model to a JSON schema, if there is one.
        former_text: The prompt as an earlier release worded it. A reply that was paid for then still serves.
    """

    text: str
    parts: tuple[Part, ...]
    lead_in: str = ""
    text_for_json: str | None = None
    former_text: str | None = None


@dataclass(frozen=True)
class Reply:
    """What came back. Where the status is `failed` or `unreachable`, the text says why."""

    text: str = ""
    status: Verdict = Verdict.ANSWERED
    tokens: int = 0  # in all; some servers don't count the two kinds apart
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    cached: bool = False
    is_charged: bool = True  # false where the teacher did no work for it


@dataclass(eq=False)
class Unavailable(ConnectionError):
    """The teacher didn't take a call, so it costs nothing and is tried again.

    Attributes:
        cause: What happened, in words that are fit for a log.
        retry_after: The seconds that the teacher asks to be left alone for.
        is_final: Whether it will last until a person acts, as a spent quota does.
        may_be_the_question: Whether one question could bring this about while others are answered.
    """

    cause: str
    retry_after: float = 0.0
    is_final: bool = False
    may_be_the_question: bool = False

    def __str__(self) -> str:
        return self.cause


AnyQuestion = Question | Request  # a function is asked with the request itself
Asked = TypeVar("Asked", Question, Request, contravariant=True)


class Backend(Protocol[Asked]):
    """Something that answers questions. Each of `workers` threads hands it up to `batch_size` at a time."""

    description: str
    workers: int
    batch_size: int
    seconds_to_stop: float  # how long `answer` may go on once `stop` is set, if it heeds that at all

    def cache_keys(self, question: Asked) -> list[list[object]]:
        """All that the reply depends on, as JSON values; then any other keys under which it may be stored."""

    def token_estimate(self, question: Asked) -> tuple[int, int]:
        """About how many tokens a call reads, and the most that it writes. Zeros where that is unknown."""

    def answer(self, questions: Sequence[Asked], stop: Event) -> list[Reply]:
        """One reply for each question. Raises `Unavailable` if the call isn't taken."""
