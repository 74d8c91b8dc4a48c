"""Rows to the text that training sees, with the assistant's part of it marked."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from srt.data.forms import Chat, Completion, Pair, Schema, as_text
from srt.data.sample import Message, Row, Span, UnusableRow, answer_places, shared_length
from srt.data.template import plain_template

MAX_ROW_CHARACTERS = 1_000_000

_STAND_IN = "\ue000\ue001"  # private-use characters, which no template writes or strips


@dataclass
class Rendering:
    text: str
    spans: list[Span]  # the assistant's characters
    messages: list[Message]
    prompt: str | None = None  # what a completion-only loss leaves out
    chat: dict[str, Any] = field(default_factory=dict)  # the template's arguments, where one was used


def _difference(text: str, probe: str) -> Span:
    """The part of `text` that `probe` has something else for."""
    start = shared_length(text, probe)
    return start, len(text) - shared_length(text[start:][::-1], probe[start:][::-1])


def _check_size(value: Any) -> None:
    if (
        len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        > MAX_ROW_CHARACTERS
    ):
        raise UnusableRow("too_large")


class Renderer:
    """Finds answers by rendering a row again with stand-ins for them, so text that looks like a template is safe."""

    def __init__(
        self,
        tokenizer: Any,
        schema: Schema,
        chat_template: str | None = None,
        formatting_func: Callable[[Row], str] | None = None,
    ) -> None:
        self.tokenizer, self.schema, self.formatting_func = tokenizer, schema, formatting_func
        self.eos = tokenizer.eos_token
        plain = plain_template(tokenizer)
        has_own_template = (chat_template or tokenizer.chat_template) not in (None, "", plain)
        needs_template = type(schema.form) is Pair or (isinstance(schema.form, Chat) and not has_own_template)
        self.is_plain = needs_template and not schema.text
        self.chat_template = plain if self.is_plain else chat_template
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special_tokens = tuple(specials | set(tokenizer.all_special_tokens))

    def render(self, row: Row) -> Rendering:
        form = self.schema.form
        messages = form.messages(row) if form else []
        _check_size(messages)
        if self.schema.text:
            return self._text(row, messages)
        if isinstance(form, Completion):
            prompt, completion = as_text(row.get(form.instruction)), as_text(row.get(form.response))
            answer = messages[-1]["content"] = completion.removesuffix(self.eos)
            return Rendering(prompt + answer + self.eos, [(len(prompt), len(prompt + answer))], messages, prompt)
        if isinstance(form, Chat):
            return self._conversation(row, form, messages)
        if form is None:
            raise UnusableRow("response_not_found")
        rendering = self._chat(messages, messages, {"chat_template": self.chat_template})
        rendering.prompt = rendering.text[: -len(messages[-1]["content"] + self.eos)]
        return rendering

    def rewritten(self, row: Row, response: str, instruction: str | None) -> Row:
        """The row in its own form, with a new last answer and perhaps a new last instruction."""
        form, column = self.schema.form, self.schema.text
        new = form.rewritten(row, response, instruction) if form else dict(row)
        if column and not self.formatting_func:
            text = as_text(row[column])
            ((start, stop),) = self.render(row).spans
            before = text[:start]
            if isinstance(form, Pair) and instruction is not None:
                for source in filter(None, (form.input, form.instruction)):
                    if old := as_text(row.get(source)).strip():
                        before = new[source].join(before.rsplit(old, 1))
            new[column] = before + response + text[stop:]
        elif column and not form:
            raise UnusableRow("no_column_to_rewrite")
        return new

    def _text(self, row: Row, messages: list[Message]) -> Rendering:
        form, marker = self.schema.form, self.schema.marker
        try:
            text = as_text(self.formatting_func(row) if self.formatting_func else row.get(self.schema.text or ""))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnusableRow("formatting_failed") from error
        _check_size(text)
        body = text.rstrip()
        while body.endswith(self.special_tokens):
            body = body.removesuffix(max(filter(body.endswith, self.special_tokens), key=len)).rstrip()

        if marker:
            before, found, after = body.rpartition(marker)
            start, stop = len(body) - len(after.lstrip()) if found else -1, len(body)
            asked = before.removeprefix(self.tokenizer.bos_token or "").strip()
            messages = messages or Pair("asked", "answer").messages({"asked": asked, "answer": after.strip()})
        elif form and self.formatting_func:
            start, stop = _difference(text, self.formatting_func(form.rewritten(row, _STAND_IN)))
        else:  # the text was made elsewhere, so searching is all there is
            answer = messages[-1]["content"].strip() if messages else None
            start = -1 if answer is None else body.rfind(answer)
            stop = start + len(answer or "")
        if start < 0:
            raise UnusableRow("response_not_found")
        return Rendering(text if text.endswith(self.eos) else text + self.eos, [(start, stop)], messages)

    def _conversation(self, row: Row, form: Chat, messages: list[Message]) -> Rendering:
        try:
            tools = row.get(self.schema.tools or "")
            tools = json.loads(tools or "null") if isinstance(tools, str) else tools
        except ValueError:
            raise UnusableRow("malformed") from None
        _check_size(tools)
        arguments = {
            "chat_template": self.chat_template,
            "tools": tools or None,
            **(row.get("chat_template_kwargs") or {}),
        }
        # TRL passes messages on as they are. Standard ones serve where the template can't read those.
        given = form.as_given(row)
        has_parts = any(isinstance(message.get("content"), list) for message in given)  # many templates print the list
        for attempt in [messages] if self.is_plain or has_parts else [given, messages]:
            try:
                rendering = self._chat(attempt, messages, arguments)
                if not rendering.spans and attempt is not messages:
                    continue
                if len(form.columns) == 2:
                    asked = attempt[: len(form.turns(row, form.columns[0]))]
                    rendering.prompt = self._apply(asked, arguments | {"add_generation_prompt": True})
                return rendering
            except (TemplateError, TypeError, ValueError) as error:
                failure = error
        raise UnusableRow("template_failed") from failure

    def _apply(self, messages: Sequence[Message], arguments: dict[str, Any]) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments)

    def _chat(self, given: list[Message], messages: list[Message], arguments: dict[str, Any]) -> Rendering:
        text = self._apply(given, arguments)
        answers = answer_places(messages)

        def probe(places: Sequence[int]) -> str:
            stand_ins = {place: {"role": given[place]["role"], "content": _STAND_IN} for place in places}
            return self._apply([stand_ins.get(place, message) for place, message in enumerate(given)], arguments)

        spans = _verbatim_spans(
            text, probe(answers).split(_STAND_IN), [messages[place]["content"] for place in answers]
        )
        if spans is None:  # the template edits answers, or adds reasoning or tool calls to them
            spans = []
            for place in answers:
                try:
                    spans.append(_difference(text, probe([place])))
                except TemplateError:  # some templates insist that a tool's result follows a call
                    continue
        spans = [(start, stop) for start, stop in spans if re.search(r"\S", text[start:stop])]
        return Rendering(text, spans, messages, chat={"conversation": given, **arguments})


def _verbatim_spans(text: str, fixed: list[str], answers: list[str]) -> list[Span] | None:
    """The answers' spans, if `text` is just the fixed parts with the answers between them."""
    if len(fixed) != len(answers) + 1 or "".join(map(str.__add__, fixed, [*answers, ""])) != text:
        return None
    spans, position = [], 0
    for before, answer in zip(fixed, answers, strict=False):
        spans.append((position + len(before), position + len(before) + len(answer)))
        position = spans[-1][1]
    return spans
