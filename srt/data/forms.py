"""The forms that rows come in: how each reads as a conversation, and how it takes a rewrite."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from srt.data.sample import Message, Row, UnusableRow
from srt.options import ColumnOptions

INSTRUCTION_NAMES = ("instruction", "question", "query", "problem", "prompt", "q", "input")
INPUT_NAMES = ("input", "context")
RESPONSE_NAMES = ("output", "response", "answer", "completion", "solution", "a")

ACCEPTED_FORMS = (
    "Accepted forms: instruction, input and output; instruction, context and response; question and answer; "
    "prompt and completion; messages; conversations (ShareGPT); input_ids with labels that mask the prompt; "
    "or a text beside its source columns. Name other columns with `instruction_column`, `input_column` and "
    "`response_column`, or split a single text with `response_marker`."
)

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else str(value)


def _exchange(instruction: str, response: str) -> list[Message]:
    return [{"role": "user", "content": instruction}, {"role": "assistant", "content": response}]


@dataclass(frozen=True)
class Pair:
    """An instruction and its answer, each in a column."""

    instruction: str
    response: str
    input: str | None = None
    system: str | None = None
    history: str | None = None

    def messages(self, row: Row) -> list[Message]:
        asked = [as_text(row.get(column)) for column in (self.instruction, self.input) if column]
        system = as_text(row.get(self.system or ""))
        messages = [{"role": "system", "content": system}] if system else []
        for turn in row.get(self.history or "") or ():
            if not isinstance(turn, list) or len(turn) != 2:
                raise UnusableRow("malformed")
            messages += _exchange(*map(as_text, turn))
        return messages + _exchange("\n\n".join(filter(str.strip, asked)), as_text(row.get(self.response)))

    def rewritten(self, row: Row, response: str, instruction: str | None = None) -> Row:
        row = row | {self.response: response}
        if instruction is None:
            return row
        # A new instruction is self-contained.
        return row | {self.instruction: instruction} | ({self.input: ""} if self.input else {})


class Completion(Pair):
    """A prompt and its continuation, which are joined with no template."""


@dataclass(frozen=True)
class Chat:
    """A list of messages, or a prompt's messages followed by a completion's."""

    columns: tuple[str, ...]

    def turns(self, row: Row, column: str) -> list[Message]:
        turns = row.get(column)
        if isinstance(turns, str):  # as a spreadsheet holds them
            try:
                turns = json.loads(turns)
            except ValueError:
                raise UnusableRow("malformed") from None
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise UnusableRow("malformed")
        return turns

    def as_given(self, row: Row) -> list[Message]:
        """The messages as TRL would hand them to a chat template."""
        names = {"from": "role", "value": "content"}
        turns = [turn for column in self.columns for turn in self.turns(row, column)]
        return [{names.get(key.lower(), key.lower()): value for key, value in turn.items()} for turn in turns]

    def messages(self, row: Row) -> list[Message]:
        """The messages with standard roles, and text for content."""
        messages = []
        for turn in self.as_given(row):
            role, content = as_text(turn.get("role")).lower(), turn.get("content")
            if not role:
                raise UnusableRow("malformed")
            if isinstance(content, list) and all(isinstance(part, dict) for part in content):
                if any(part.get("type", "text") != "text" for part in content):
                    raise UnusableRow("not_text")
                content = "".join(as_text(part.get("text")) for part in content)
            extras = {key: value for key, value in turn.items() if value is not None}
            messages.append(extras | {"role": _ROLES.get(role, role), "content": as_text(content)})
        return messages

    def rewritten(self, row: Row, response: str, instruction: str | None = None) -> Row:
        asked, answered = last_exchange(self.messages(row))
        changes = {answered: response} | ({} if instruction is None else {asked: instruction})
        row, place = dict(row), 0
        for column in self.columns:
            turns = []
            for turn in self.turns(row, column):
                if place in changes:
                    key = next((key for key in turn if key.lower() in ("content", "value")), "content")
                    parts = isinstance(turn.get(key), list)
                    turn = turn | {key: [{"type": "text", "text": changes[place]}] if parts else changes[place]}
                turns.append(turn)
                place += 1
            row[column] = json.dumps(turns, ensure_ascii=False) if isinstance(row[column], str) else turns
        return row


def last_exchange(messages: Sequence[Message]) -> tuple[int, int]:
    """The places of the last user turn that has an answer, and of that answer. A teacher rewrites these."""
    answered = max((place for place, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
    asked = max((place for place in range(answered) if messages[place]["role"] == "user"), default=-1)
    return asked, answered


@dataclass(frozen=True)
class Schema:
    """Where a data set keeps each part of a row. Training reads `text` where it is set, else `form`."""

    form: Pair | Chat | None
    text: str | None = None
    marker: str | None = None
    tools: str | None = None

    @classmethod
    def detect(
        cls, rows: Sequence[Row], options: ColumnOptions, text_field: str = "text", formatted: bool = False
    ) -> "Schema":
        """Recognise the form of some rows. With `formatted`, a function makes each row's text."""
        columns = columns_of(rows)
        if any(find_column(columns, name) for name in ("image", "images", "audio", "video", "videos")):
            raise ValueError("Only text can be scored. Remove the image, audio or video column, or use SFTTrainer.")
        form = detect_form(rows, options)
        text = "text" if formatted else find_column(columns, text_field)
        # TRL prefers messages, or a prompt and completion, to any text.
        if isinstance(form, Chat | Completion) or (form and text in vars(form).values() and not formatted):
            text = None
        if options.response_marker and not text:
            raise ValueError(f"`response_marker` splits a `{text_field}` column, but the columns in use are {columns}.")
        if not (form or options.response_marker or "input_ids" in columns):
            raise ValueError(
                f"No instruction and answer found in the columns {columns}. "
                f"(In a table, the first line must name the columns.) {ACCEPTED_FORMS}"
            )
        return cls(form, text, options.response_marker, find_column(columns, "tools"))


def find_column(columns: Sequence[str], *names: str) -> str | None:
    """The first of `names` that is a column, in any letter case."""
    folded = {column.strip().casefold(): column for column in reversed(columns)}
    return next(
        (
            name if name in columns else folded[name.casefold()]
            for name in names
            if name in columns or name.casefold() in folded
        ),
        None,
    )


def required_column(columns: Sequence[str], name: str, option: str) -> str:
    column = find_column(columns, name)
    if column is None:
        raise ValueError(f"`{option}` is {name!r}, but the columns are {list(columns)}.")
    return column


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def detect_form(rows: Sequence[Row], options: ColumnOptions) -> Pair | Chat | None:
    columns = columns_of(rows)
    named = {
        option: required_column(columns, name, option)
        for option in ("instruction_column", "input_column", "response_column")
        if (name := getattr(options, option))
    }
    if not named:
        prompt, completion = find_column(columns, "prompt"), find_column(columns, "completion")
        if prompt and completion:
            is_chat = any(isinstance(row.get(prompt), list) for row in rows)
            return Chat((prompt, completion)) if is_chat else Completion(prompt, completion)
        if chat := find_column(columns, "messages", "conversations", "conversation"):
            return Chat((chat,))

    free = [column for column in columns if column not in named.values()]
    instruction = named.get("instruction_column") or find_column(free, *INSTRUCTION_NAMES)
    response = named.get("response_column") or find_column(free, *RESPONSE_NAMES)
    if not (instruction and response):
        return None
    free = [column for column in free if column != instruction]
    return Pair(
        instruction,
        response,
        input=named.get("input_column") or find_column(free, *INPUT_NAMES),
        system=find_column(free, "system", "system_prompt"),
        history=find_column(free, "history"),
    )
