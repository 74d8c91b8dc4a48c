"""Applying a chat template, and finding out what it did with each turn.

Templates drop what they don't know in silence. So a conversation is also rendered with markers for its texts, which
shows what gets through, and with stand-ins for its answers, which shows where they lie whatever the text holds.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from srt.data.messages import Turn
from srt.data.sample import Message, Span, Status, UnusableRow, answer_places, is_blank, is_trained, shared_length
from srt.data.values import as_text

STAND_IN = "\ue000\ue001"  # private-use characters, which no template writes or strips

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, AttributeError, LookupError)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_END_OF_THOUGHT = "</think>"

Dialect = Callable[[Turn], Turn]


def _as_it_is(turn: Turn) -> Turn:
    return turn


def _arguments_as_text(turn: Turn) -> Turn:
    return _with_calls(turn, lambda function: {"arguments": as_text(function["arguments"])})


def _content_in_parts(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


# The first that a template reads whole is used.
_DIALECTS = (_as_it_is, _arguments_as_text, _content_in_parts)


@dataclass
class ChatTemplate:
    """A template with its clock stopped at `moment`, so that a row is the same text for as long as a run lasts."""

    tokenizer: PreTrainedTokenizerBase
    source: str | None  # None for the tokenizer's own
    moment: datetime
    _verdicts: dict[str, Dialect | tuple[Status, str]] = field(default_factory=dict, init=False)

    def bound(self, messages: Sequence[Message], arguments: dict[str, Any]) -> "BoundTemplate":
        """The template, ready for these messages. Raises if it can't say all of them."""
        source = self.tokenizer.get_chat_template(self.source, arguments.get("tools"))
        arguments = {"chat_template": _stopped_at(source, self.moment)} | arguments
        # Templates go by roles and kinds of content, so conversations of one shape need only one trial.
        shape = repr(
            (list(map(_shape, messages)), arguments | {"chat_template": None, "tools": not arguments["tools"]})
        )
        verdict = self._verdicts.get(shape) or self._try_dialects(messages, arguments)
        if not (isinstance(verdict, tuple) and verdict[0] == Status.TEMPLATE_FAILED):  # which a row's values may cause
            self._verdicts[shape] = verdict
        if isinstance(verdict, tuple):
            raise UnusableRow(*verdict)
        return BoundTemplate(self.tokenizer, arguments, verdict)

    def _try_dialects(self, messages: Sequence[Message], arguments: dict[str, Any]) -> Dialect | tuple[Status, str]:
        faults = []
        for dialect in _DIALECTS:
            try:
                BoundTemplate(self.tokenizer, arguments, dialect).check_whole(messages)
                return dialect
            except UnusableRow as fault:
                faults.append((fault.status, fault.detail))
        # What a template drops in a dialect that it reads says more than its error in one that it doesn't.
        telling = (Status.TEMPLATE_DROPS_TOOL_CALL, Status.TEMPLATE_DROPS_REASONING)
        return next((fault for fault in faults if fault[0] in telling), faults[0])


@dataclass(frozen=True)
class BoundTemplate:
    """A template with one row's tools and settings."""

    tokenizer: PreTrainedTokenizerBase
    arguments: dict[str, Any]
    dialect: Dialect

    def text(self, messages: Sequence[Message | Turn], **settings: bool) -> str:
        return self._apply(messages, tokenize=False, **settings)

    def assistant_mask(self, messages: Sequence[Message]) -> list[int]:
        return self._apply(messages, return_dict=True, return_assistant_tokens_mask=True)["assistant_masks"]

    def check_whole(self, messages: Sequence[Message]) -> None:
        marked = [_marked(message, place) for place, message in enumerate(messages)]
        text = self.text(marked)
        # A list that is printed whole holds the marker too.
        if self.dialect is _content_in_parts and "'type': 'text'" in text:
            raise UnusableRow(Status.TEMPLATE_FAILED)
        for place, message in enumerate(messages):
            for number in range(len(message.get("tool_calls", ()))):
                if _marker(f"call{number}", place) not in text:
                    raise UnusableRow(Status.TEMPLATE_DROPS_TOOL_CALL, f"It drops a tool call of turn {place + 1}.")
        last_asked = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=-1)
        for place, message in enumerate(messages):
            if message["content"].strip() and _marker("text", place) not in text:
                raise UnusableRow(Status.TEMPLATE_DROPS_TURN, f"It drops turn {place + 1} ({message['role']}).")
            # Reasoning that a later turn has left behind is hidden on purpose.
            for thought in _thoughts(message) if place > last_asked and is_trained(message) else ():
                if _marker(thought, place) not in text + self.text(marked[: place + 1]):
                    raise UnusableRow(Status.TEMPLATE_DROPS_REASONING, f"It drops the reasoning of turn {place + 1}.")

    def answer_spans(self, messages: Sequence[Message], text: str) -> list[Span]:
        """The characters of each answer that is trained on."""
        places = answer_places(messages)
        if all(messages[place].keys().isdisjoint(("tool_calls", "reasoning_content")) for place in places):
            fixed = self._probe(messages, {place: _stand_in(messages[place]) for place in places}).split(STAND_IN)
            if (spans := _verbatim_spans(text, fixed, [messages[place]["content"] for place in places])) is not None:
                return spans
        # The template edits answers, or adds reasoning or tool calls to them.
        return [self._span(messages, place, text) for place in places]

    def context_spans(self, messages: Sequence[Message], text: str) -> list[Span]:
        """The characters of each turn that is marked as not to be trained on, with the token that ends it."""
        places = [place for place, message in enumerate(messages) if not is_trained(message) and not is_blank(message)]
        if not places:
            return []
        exchange = [{"role": "user", "content": STAND_IN}, {"role": "assistant", "content": STAND_IN}]
        *_, between, _, closing = self.text(exchange * 2).split(STAND_IN)
        return [
            (start, stop + (len(closing) if text.startswith(closing, stop) else shared_length(text[stop:], between)))
            for start, stop in (self._span(messages, place, text) for place in places)
        ]

    def _span(self, messages: Sequence[Message], place: int, text: str) -> Span:
        message = messages[place]
        if "tool_calls" not in message:
            return difference(text, self._probe(messages, {place: _stand_in(message)}))
        results = [each["content"].strip() for each in messages[place + 1 : place + 2] if each["role"] == "tool"]
        with suppress(UnusableRow):
            start, stop = difference(text, self._probe(messages, {place: _stand_in(message)}))
            if not any(result[:40] in text[start:stop] for result in results):
                return start, stop
        # Some templates refuse or drop a result that follows no call, and repeat the call's name beside the result.
        renamed = _with_calls(_texts_replaced(message), lambda _: {"name": STAND_IN})
        reargued = _with_calls(_texts_replaced(message), lambda _: {"arguments": {STAND_IN: [STAND_IN]}})
        start, _ = difference(text, self._probe(messages, {place: renamed}))
        return start, difference(text, self._probe(messages, {place: reargued}))[1]

    def _probe(self, messages: Sequence[Message], changes: dict[int, Turn]) -> str:
        return self.text([changes.get(place, message) for place, message in enumerate(messages)])

    def _apply(self, messages: Sequence[Message | Turn], **settings: Any) -> Any:
        turns = [self.dialect(_for_templates(message)) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(turns, **self.arguments | settings)
        except TEMPLATE_ERRORS as error:
            raise UnusableRow(Status.TEMPLATE_FAILED, f"It says: {error}") from error


def difference(text: str, probe: str) -> Span:
    """The part of `text` that `probe` has something else for."""
    start = shared_length(text, probe)
    return start, len(text) - shared_length(text[start:][::-1], probe[start:][::-1])


def reasoning_of(message: Message) -> str:
    return message.get("reasoning_content", "").strip() or _tagged_thought(message)


@lru_cache
def _stopped_at(source: str, moment: datetime) -> str:
    return _CLOCK.sub(lambda call: json.dumps(moment.strftime(call[2])), source)


def _for_templates(message: Message | Turn) -> Turn:
    turn = {key: value for key, value in message.items() if key != "trained"}
    if "reasoning_content" in turn:  # gpt-oss's name for it, which older releases of transformers don't fill in
        turn["thinking"] = turn["reasoning_content"]
    return turn


def _with_calls(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = [call | {"function": call["function"] | change(call["function"])} for call in turn["tool_calls"]]
    return turn | {"tool_calls": calls}


def _stand_in(message: Message) -> Turn:
    return {"role": message["role"], "content": STAND_IN}


def _texts_replaced(message: Message) -> Turn:
    return dict(message) | {key: STAND_IN for key in ("content", "reasoning_content") if message.get(key)}


def _thoughts(message: Message) -> list[str]:
    """The ways in which a turn holds reasoning."""
    return ["field"] * ("reasoning_content" in message) + ["tagged"] * bool(_tagged_thought(message))


def _tagged_thought(message: Message) -> str:
    thought, has_tag, _ = message["content"].partition(_END_OF_THOUGHT)
    return thought.replace("<think>", "").strip() if has_tag and message["role"] == "assistant" else ""


def _shape(message: Message) -> tuple:
    calls = [list(call) for call in message.get("tool_calls", ())]
    return message["role"], bool(message["content"].strip()), _thoughts(message), list(message), calls


def _marker(kind: str, place: int) -> str:
    return f"srt{kind}at{place}end"


def _marked(message: Message, place: int) -> Turn:
    turn, thoughts = dict(message), _thoughts(message)
    if message["content"].strip():
        tagged = f"<think>\n{_marker('tagged', place)}\n{_END_OF_THOUGHT}\n\n" if "tagged" in thoughts else ""
        turn["content"] = tagged + _marker("text", place)
    if "field" in thoughts:
        turn["reasoning_content"] = _marker("field", place)
    numbers = iter(range(len(message.get("tool_calls", ()))))
    return _with_calls(turn, lambda _: {"arguments": {"value": _marker(f"call{next(numbers)}", place)}})


def _verbatim_spans(text: str, fixed: list[str], answers: list[str]) -> list[Span] | None:
    """The answers' spans, if `text` is just the fixed parts with the answers between them."""
    if len(fixed) != len(answers) + 1 or "".join(map(str.__add__, fixed, [*answers, ""])) != text:
        return None
    spans, position = [], 0
    for before, answer in zip(fixed, answers, strict=False):
        spans.append((position + len(before), position + len(before) + len(answer)))
        position = spans[-1][1]
    return spans
