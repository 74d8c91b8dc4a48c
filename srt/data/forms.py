"""The forms that rows come in: how each reads as a conversation, and how it takes a rewrite."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from srt.data.messages import Turn, are_turns, read_turn, read_turns, with_text
from srt.data.sample import Message, Row, Status, UnusableRow, is_trained
from srt.data.values import as_text, from_cell, is_empty, is_off, without_nulls
from srt.options import ColumnOptions

QUESTION_NAMES = ("question", "query", "problem")
INSTRUCTION_NAMES = ("instruction", *QUESTION_NAMES, "prompt", "q", "input")
INPUT_NAMES = ("input", "context")
RESPONSE_NAMES = ("output", "response", "answer", "completion", "solution", "a")
CHAT_NAMES = ("messages", "conversations", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message", "system_instruction")
MEDIA_NAMES = ("image", "images", "audio", "audios", "video", "videos")
WEIGHT_NAMES = ("weight", "sample_weight", "loss_weight", "train", "trainable")

ACCEPTED_FORMS = (
    "Accepted forms: instruction, input and output; instruction, context and response; question and answer; "
    "prompt and completion; messages; conversations (ShareGPT); input_ids with labels that mask the prompt; "
    "or a text beside its source columns. Name other columns with `instruction_column`, `input_column` and "
    "`response_column`, or split a single text with `response_marker`."
)


class UnknownFormError(ValueError):
    """Data with no instruction and answer in it."""


@dataclass(frozen=True)
class Pair:
    """An instruction and its answer, each in a column. Either may be a list of turns, as in preference data."""

    instruction: str
    response: str
    input: str | None = None
    system: str | None = None
    history: str | None = None
    further_inputs: tuple[str, ...] = ()
    with_turns: tuple[str, ...] = ()  # those of its columns that hold turns
    needs_instruction: bool = False  # whether an input alone is a row that has lost its instruction

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.input, *self.further_inputs) if self.input else ()

    @property
    def uses(self) -> dict[str | None, str]:
        asked = {self.system: "system prompt", self.history: "history", self.instruction: "instruction"}
        return asked | dict.fromkeys(self.inputs, "input") | {self.response: "answer"}

    def messages(self, row: Row) -> list[Message]:
        answer = self._turns(row, self.response)
        if answer and any(message["role"] == "user" for message in read_turns(answer)):  # it repeats the prompt
            messages = read_turns(answer, row.get(self.system or ""))
            for message in messages[: last_exchange(messages)[0]]:
                if message["role"] == "assistant":
                    message["trained"] = False
            return messages
        answer = answer or [{"role": "assistant", "content": as_text(row.get(self.response))}]
        return read_turns([*self._history(row), *self._asked(row), *answer], row.get(self.system or ""))

    def lacks_instruction(self, row: Row) -> bool:
        return self.needs_instruction and is_empty(row.get(self.instruction))

    def rewritten(self, row: Row, response: str, instruction: str | None = None) -> Row:
        new = row | {self.response: response}
        if turns := self._turns(row, self.response):
            new[self.response] = _stored_like(row[self.response], _reworded(turns, response, instruction))
        if instruction is None:
            return new
        new[self.instruction] = instruction
        if turns := self._turns(row, self.instruction):
            new[self.instruction] = _stored_like(
                row[self.instruction], [*turns[:-1], with_text(turns[-1], instruction)]
            )
        return new | dict.fromkeys(self.inputs, "")  # a new instruction is self-contained

    def _turns(self, row: Row, column: str) -> list[Turn] | None:
        return _turns_or_none(row.get(column)) if column in self.with_turns else None

    def _asked(self, row: Row) -> list[Turn]:
        if turns := self._turns(row, self.instruction):
            return turns
        texts = [as_text(row.get(column)) for column in (self.instruction, *self.inputs)]
        further = [text for place, text in enumerate(texts) if place > 1 and text not in texts[:place]]
        return [{"role": "user", "content": "\n\n".join(filter(str.strip, texts[:2] + further))}]

    def _history(self, row: Row) -> list[Turn]:
        history = from_cell(row.get(self.history or "")) or []
        if are_turns(history):
            return history
        if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
            raise UnusableRow(Status.MALFORMED, f"`{self.history}` must hold turns, or pairs of question and answer.")
        return [
            {"role": role, "content": as_text(text)}
            for exchange in history
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]


class Completion(Pair):
    """A prompt and its continuation, which are joined with no template."""

    def prompt(self, row: Row) -> str:
        system = [message["content"] for message in read_turns([], row.get(self.system or ""))]
        return "\n\n".join([*system, as_text(row.get(self.instruction))])


@dataclass(frozen=True)
class Chat:
    """A list of messages, or a prompt's messages followed by a completion's."""

    columns: tuple[str, ...]
    system: str | None = None

    @property
    def uses(self) -> dict[str | None, str]:
        return {self.system: "system prompt"} | dict.fromkeys(self.columns, "turns")

    def turns(self, row: Row, column: str) -> list[Turn]:
        value = row.get(column)
        if len(self.columns) == 2 and isinstance(value, str) and not _turns_or_none(value):  # only one side has turns
            return [{"role": ("user", "assistant")[self.columns.index(column)], "content": value}]
        turns = from_cell(value)
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise UnusableRow(Status.MALFORMED, f"`{column}` must hold a list of turns.")
        return turns

    def messages(self, row: Row, columns: Sequence[str] = ()) -> list[Message]:
        turns = [turn for column in columns or self.columns for turn in self.turns(row, column)]
        return read_turns(turns, row.get(self.system or ""))

    def rewritten(self, row: Row, response: str, instruction: str | None = None) -> Row:
        turns = _reworded([turn for column in self.columns for turn in self.turns(row, column)], response, instruction)
        new = dict(row)
        for column in self.columns:
            count = len(self.turns(row, column))
            new[column], turns = _stored_like(row[column], turns[:count]), turns[count:]
        return new


def last_exchange(messages: Sequence[Message]) -> tuple[int, int]:
    """The places of the last answer that is trained on, and of the user's turn before it. A teacher rewrites these."""
    answers = (place for place, each in enumerate(messages) if each["role"] == "assistant" and is_trained(each))
    answered = max(answers, default=-1)
    asked = max((place for place in range(answered) if messages[place]["role"] == "user"), default=-1)
    return asked, answered


def _reworded(turns: list[Turn], response: str, instruction: str | None) -> list[Turn]:
    asked, answered = last_exchange([read_turn(turn)[-1] for turn in turns])
    if answered < 0:
        raise UnusableRow(Status.CANNOT_REWRITE)
    changes = {answered: response} | ({} if instruction is None else {asked: instruction})
    return [with_text(turn, changes[place]) if place in changes else turn for place, turn in enumerate(turns)]


def _turns_or_none(value: object) -> list[Turn] | None:
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(UnusableRow):
            value = from_cell(value)
    return value if isinstance(value, list) and are_turns(value) else None


def _stored_like(old: object, turns: list[Turn]) -> object:
    if not isinstance(old, str):
        return turns
    return json.dumps(turns, ensure_ascii=False) if old.lstrip().startswith("[") else turns[0]["content"]


@dataclass(frozen=True)
class Schema:
    """Where a data set keeps each part of a row. Training reads `text` where it is set, else `form`."""

    form: Pair | Chat | None
    text: str | None = None
    marker: str | None = None
    tools: str | None = None
    weights: tuple[str, ...] = ()
    label: str | None = None
    media: tuple[str, ...] = ()
    padded: tuple[str, ...] = ()  # columns in which Arrow has given each object the keys of all, with nulls

    @classmethod
    def detect(
        cls,
        rows: Sequence[Row],
        options: ColumnOptions,
        text_field: str = "text",
        formatted: bool = False,
        padded: Collection[str] = (),
    ) -> "Schema":
        """Recognise the form of some rows. With `formatted`, a function makes each row's text."""
        columns, form = columns_of(rows), detect_form(rows, options)
        text = "text" if formatted else find_column(columns, text_field)
        # TRL prefers messages, or a prompt and completion, to any text.
        if isinstance(form, Chat | Completion) or (form and text in form.uses and not formatted):
            text = None
        if options.response_marker and not text:
            raise UnknownFormError(
                f"`response_marker` splits a `{text_field}` column, but the columns in use are {columns}."
            )
        if not (form or options.response_marker or "input_ids" in columns):
            raise UnknownFormError(
                f"No instruction and answer found in the columns {columns}. "
                f"(In a table, a line must name the columns.) {ACCEPTED_FORMS}"
            )
        tools = find_column(columns, "tools", "functions", "toolConfig") if isinstance(form, Chat) else None
        read = [*(form.uses if form else ()), tools, "chat_template_kwargs"]
        free = [column for column in columns if column not in read]
        return cls(
            form,
            text,
            options.response_marker,
            tools,
            weights=find_columns(free, *WEIGHT_NAMES),
            label=find_column(free, "label"),
            media=find_columns(free, *MEDIA_NAMES),
            padded=tuple(column for column in padded if column in read),
        )

    def readable(self, row: Row) -> Row:
        """The row as it was written, unless it is marked to be left out or is more than text."""
        if any(is_off(row.get(column)) for column in self.weights) or self.is_labelled_false(row):
            raise UnusableRow(Status.EXCLUDED)
        if not all(is_empty(row.get(column)) for column in self.media):
            raise UnusableRow(Status.NOT_TEXT)
        return row | {column: without_nulls(row.get(column)) for column in self.padded}

    def is_labelled_false(self, row: Row) -> bool:
        return as_text(row.get(self.label or "")).casefold() == "false"


def find_columns(columns: Sequence[str], *names: str) -> tuple[str, ...]:
    """Those of `names` that are columns, in any letter case."""
    folded = {column.strip().casefold(): column for column in reversed(columns)}
    found = (name if name in columns else folded.get(name.casefold()) for name in names)
    return tuple(column for column in found if column is not None)


def find_column(columns: Sequence[str], *names: str) -> str | None:
    return next(iter(find_columns(columns, *names)), None)


def required_column(columns: Sequence[str], name: str, option: str) -> str:
    column = find_column(columns, name)
    if column is None:
        raise UnknownFormError(f"`{option}` is {name!r}, but the columns are {list(columns)}.")
    return column


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def adds_words(rows: Sequence[Row], column: str, instruction: str) -> bool:
    """Whether a column is more than a number for each row, a part of the instruction, or that inside a template."""
    pairs = [(as_text(row.get(column)).strip(), as_text(row.get(instruction)).strip()) for row in rows]
    pairs = [(text, asked) for text, asked in pairs if text]
    is_wrapper = column.casefold() == "prompt" and all(asked in text for text, asked in pairs)
    return not (is_wrapper or all(text.isdigit() for text, _ in pairs) or all(text in asked for text, asked in pairs))


def _holding_turns(rows: Sequence[Row], *columns: str) -> tuple[str, ...]:
    """An answer here and there may be a dialogue in JSON, so it takes most rows."""
    return tuple(each for each in columns if sum(bool(_turns_or_none(row.get(each))) for row in rows) * 2 > len(rows))


def detect_form(rows: Sequence[Row], options: ColumnOptions) -> Pair | Chat | None:
    columns = columns_of(rows)
    named = {
        option: required_column(columns, name, option)
        for option in ("instruction_column", "input_column", "response_column")
        if (name := getattr(options, option))
    }
    free = [column for column in columns if column not in named.values()]
    system = find_column(free, *SYSTEM_NAMES)
    if not named:
        if len(sides := find_columns(columns, "prompt", "completion")) == 2:
            is_chat = _holding_turns(rows, *sides)
            return Chat(sides, system) if is_chat else Completion(sides[0], sides[1], system=system)
        if chat := find_column(columns, *CHAT_NAMES):
            return Chat((chat,), system)

    instruction = named.get("instruction_column") or find_column(free, *INSTRUCTION_NAMES)
    response = named.get("response_column") or find_column(free, *RESPONSE_NAMES)
    if not response:
        return None
    if not instruction:
        with_turns = _holding_turns(rows, response)
        return Pair(response, response, system=system, with_turns=with_turns) if with_turns else None
    free = [column for column in free if column != instruction]
    # Beside a general instruction, the question is what it applies to.
    questions = find_columns(free, *QUESTION_NAMES)[:1] if find_column([instruction], "instruction") else ()
    questions = tuple(column for column in questions if adds_words(rows, column, instruction))
    inputs = (named["input_column"],) if "input_column" in named else (*find_columns(free, *INPUT_NAMES), *questions)
    blanks = sum(is_empty(row.get(instruction)) for row in rows)
    return Pair(
        instruction,
        response,
        input=next(iter(inputs), None),
        system=system,
        history=find_column(free, "history"),
        further_inputs=inputs[1:],
        with_turns=_holding_turns(rows, instruction, response),
        needs_instruction=not questions and blanks * 2 < len(rows),
    )
