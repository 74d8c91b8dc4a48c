"""The one type that every kind of row becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NotRequired, TypedDict

Row = dict[str, Any]
Tokens = tuple[int, ...]
Span = tuple[int, int]

IGNORED = -100


class Message(TypedDict):
    """One turn, in the form that chat templates read. Keys that only some templates know are passed on too."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    trained: NotRequired[bool]  # False for a turn that is only context


class Status(StrEnum):
    """Whether a row can be scored, or why not."""

    OK = "ok"
    EXCLUDED = "excluded"
    EMPTY_INSTRUCTION = "empty_instruction"
    EMPTY_RESPONSE = "empty_response"
    EMPTY_TURN = "empty_turn"
    RESPONSE_TRUNCATED = "response_truncated"
    RESPONSE_NOT_FOUND = "response_not_found"
    TOO_LARGE = "too_large"
    MALFORMED = "malformed"
    NOT_TEXT = "not_text"
    FORMATTING_FAILED = "formatting_failed"
    TEMPLATE_FAILED = "template_failed"
    TEMPLATE_DROPS_TURN = "template_drops_turn"
    TEMPLATE_DROPS_TOOL_CALL = "template_drops_tool_call"
    TEMPLATE_DROPS_REASONING = "template_drops_reasoning"
    NON_FINITE_LOSS = "non_finite_loss"
    OUT_OF_MEMORY = "out_of_memory"
    CANNOT_REWRITE = "cannot_rewrite"


OK = Status.OK


class UnusableRow(Exception):
    """A row that can't be scored. `detail` is a sentence for the user, where the status doesn't say it all."""

    def __init__(self, status: Status, detail: str = "") -> None:
        super().__init__(status)
        self.status, self.detail = status, detail


@dataclass
class Sample:
    """One row of the data, as it is read for training.

    Attributes:
        index: Its position in the data, from 0.
        row: Its columns, as they were given.
        messages: The row as a conversation, whatever form it came in.
        instruction: The user's turns, joined by blank lines.
        response: The assistant's turns that are trained on, joined by blank lines.
        ids: The tokens that training sees, before truncation.
        truncated: Whether `max_length` cuts it.
        is_rewrite: Whether it is the teacher's version of the row.
    """

    index: int
    row: Row
    status: Status = OK
    messages: list[Message] = field(default_factory=list)
    ids: Tokens = ()  # what training sees, before truncation
    labels: Tokens = ()
    response_spans: tuple[Span, ...] = ()  # one for each of `answer_places` that truncation leaves
    response_bytes: int = 0
    instruction_ids: Tokens = ()
    truncated: bool = False
    is_rewrite: bool = False
    example: Row | None = None  # the row as the trainer has prepared it, where it has
    detail: str = ""  # more about a status, such as a template's own error
    context_spans: tuple[Span, ...] = ()  # turns that are marked as not to be trained on

    @property
    def instruction(self) -> str:
        return text_of(self.messages, "user")

    @property
    def response(self) -> str:
        return text_of(list(filter(is_trained, self.messages)), "assistant")

    @property
    def response_ids(self) -> Tokens:
        return tuple(token for start, stop in self.response_spans for token in self.ids[start:stop])

    @property
    def is_trainable(self) -> bool:
        return any(label != IGNORED for label in self.labels[1:])


def is_trained(message: Message) -> bool:
    return message.get("trained", True)


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls"))


def answer_places(messages: Sequence[Message]) -> list[int]:
    """Where the assistant says something or calls a tool, and is to be trained on it."""
    return [
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and is_trained(message) and not is_blank(message)
    ]


def text_of(messages: Sequence[Message], role: str) -> str:
    return "\n\n".join(message["content"] for message in messages if message["role"] == role and message["content"])


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # slices compare at C speed
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
