"""The one type that every kind of row becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]
Tokens = tuple[int, ...]
Span = tuple[int, int]

IGNORED = -100
OK = "ok"


class UnusableRow(Exception):
    """A row that can't be scored. Its one argument is the status to report."""


@dataclass
class Sample:
    index: int
    row: Row
    status: str = OK
    messages: list[Message] = field(default_factory=list)
    ids: Tokens = ()  # what training sees, before truncation
    labels: Tokens = ()
    response_spans: tuple[Span, ...] = ()  # the assistant's tokens that truncation leaves
    response_bytes: int = 0
    instruction_ids: Tokens = ()
    truncated: bool = False
    is_rewrite: bool = False
    example: Row | None = None  # the row as the trainer has prepared it, where it has

    @property
    def instruction(self) -> str:
        return text_of(self.messages, "user")

    @property
    def response(self) -> str:
        return text_of(self.messages, "assistant")

    @property
    def response_ids(self) -> Tokens:
        return tuple(token for start, stop in self.response_spans for token in self.ids[start:stop])

    @property
    def is_trainable(self) -> bool:
        return any(label != IGNORED for label in self.labels[1:])


def answer_places(messages: Sequence[Message]) -> list[int]:
    """Where the assistant says something or calls a tool."""
    return [
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and (message["content"].strip() or message.get("tool_calls"))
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
