"""Rows to the text that training sees, with the assistant's part of it marked."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time

from transformers import PreTrainedTokenizerBase

from srt.data.chat import STAND_IN, BoundTemplate, ChatTemplate, difference
from srt.data.forms import Chat, Completion, Pair, Schema
from srt.data.messages import read_tools
from srt.data.sample import OK, Message, Row, Span, Status, UnusableRow, is_blank, is_trained, text_of
from srt.data.template import plain_template
from srt.data.values import as_text, objects_in

MAX_ROW_CHARACTERS = 1_000_000


@dataclass
class Rendering:
    text: str
    spans: list[Span]  # the characters of the answers that are trained on
    messages: list[Message]
    prompt: str | None = None  # what a completion-only loss leaves out
    template: BoundTemplate | None = None  # where one was used
    context: list[Span] = field(default_factory=list)  # what no loss may cover
    fault: Status = OK  # of a row that has a text all the same


class Renderer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        schema: Schema,
        chat_template: str | None = None,
        formatting_func: Callable[[Row], str] | None = None,
        day: date | None = None,
    ) -> None:
        """`day` is the date for templates that print one. By default, it is today."""
        self.tokenizer, self.schema, self.formatting_func = tokenizer, schema, formatting_func
        self.eos: str = tokenizer.eos_token
        plain = plain_template(tokenizer)
        has_own_template = (chat_template or tokenizer.chat_template) not in (None, "", plain)
        needs_template = type(schema.form) is Pair or (isinstance(schema.form, Chat) and not has_own_template)
        self.is_plain = needs_template and not schema.text
        self.chat_template = plain if self.is_plain else chat_template
        self.template = ChatTemplate(tokenizer, self.chat_template, datetime.combine(day or date.today(), time()))
        self.prints_date = "strftime_now" in str(self.chat_template or tokenizer.chat_template)
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special_tokens = tuple(sorted(specials | set(tokenizer.all_special_tokens)))

    def on(self, day: date) -> "Renderer":
        return Renderer(self.tokenizer, self.schema, self.chat_template, self.formatting_func, day)

    def messages(self, row: Row) -> list[Message]:
        """The row as a conversation, without the cost of a template."""
        form, readable = self.schema.form, self.schema.readable(row)
        if form is None:
            return self._text(row, []).messages if self.schema.text else []
        messages = form.messages(readable)
        if isinstance(form, Completion):
            messages[-1]["content"] = messages[-1]["content"].removesuffix(self.eos)
        for message in messages[:-1] if self.schema.text else ():  # in a text, only the last answer is looked for
            if message["role"] == "assistant":
                message["trained"] = False
        return messages

    def render(self, row: Row) -> Rendering:
        form, readable = self.schema.form, self.schema.readable(row)
        messages = self.messages(row) if form else []
        _check_size(messages)
        if self.schema.text:
            rendering = self._text(row, messages)
        elif isinstance(form, Completion):
            prompt, answer = form.prompt(readable), messages[-1]["content"]
            rendering = Rendering(prompt + answer + self.eos, [(len(prompt), len(prompt + answer))], messages, prompt)
        elif form:
            rendering = self._conversation(readable, form, messages)
        else:
            raise UnusableRow(Status.RESPONSE_NOT_FOUND)
        if isinstance(form, Pair) and form.lacks_instruction(row):
            rendering.fault = Status.EMPTY_INSTRUCTION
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
                for source in (*form.inputs, form.instruction):
                    if old := as_text(row.get(source)).strip():
                        before = new[source].join(before.rsplit(old, 1))
            new[column] = before + response + text[stop:]
        elif column and not form:
            raise UnusableRow(Status.CANNOT_REWRITE)
        return new

    def _text(self, row: Row, messages: list[Message]) -> Rendering:
        form, marker = self.schema.form, self.schema.marker
        try:
            text = as_text(self.formatting_func(row) if self.formatting_func else row.get(self.schema.text or ""))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnusableRow(Status.FORMATTING_FAILED, f"It raised {error!r}.") from error
        _check_size(text)
        body = text.rstrip()
        while body.endswith(self.special_tokens):
            body = body.removesuffix(max(filter(body.endswith, self.special_tokens), key=len)).rstrip()

        if marker:
            before, found, after = body.rpartition(marker)
            start, stop = len(body) - len(after.lstrip()) if found else -1, len(body)
            asked = before.removeprefix(self.tokenizer.bos_token or "").strip()
            messages = messages or [{"role": "user", "content": asked}, {"role": "assistant", "content": after.strip()}]
        elif form and self.formatting_func:
            start, stop = difference(text, self.formatting_func(form.rewritten(row, STAND_IN)))
        else:  # the text was made elsewhere, so searching is all there is
            answer = messages[-1]["content"].strip() if messages else None
            start = -1 if answer is None else body.rfind(answer)
            stop = start + len(answer or "")
        if start < 0:
            raise UnusableRow(Status.RESPONSE_NOT_FOUND)
        return Rendering(text if text.endswith(self.eos) else text + self.eos, [(start, stop)], messages)

    def _conversation(self, row: Row, form: Pair | Chat, messages: list[Message]) -> Rendering:
        answers = [message for message in messages if message["role"] == "assistant"]
        if answers and not any(map(is_trained, answers)):
            raise UnusableRow(Status.EXCLUDED)
        tools = read_tools(row.get(self.schema.tools or ""))
        _check_size(tools)
        settings = {key: value for each in objects_in(row.get("chat_template_kwargs")) for key, value in each.items()}
        template = self.template.bound(messages, {"tools": tools or None} | settings)
        text = template.text(messages)
        rendering = Rendering(text, template.answer_spans(messages, text), messages, template=template)
        if not all(text[start:stop].strip() for start, stop in rendering.spans):
            raise UnusableRow(Status.TEMPLATE_DROPS_TURN, "It leaves nothing of an answer.")
        rendering.context, rendering.fault = template.context_spans(messages, text), _empty_turn(messages)
        if isinstance(form, Pair):
            asked = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=0) + 1
            is_text = len(messages) == asked + 1 and len(messages[-1]) == 2  # which spares rendering the prompt
            rendering.prompt = (
                text.removesuffix(messages[-1]["content"] + self.eos)
                if is_text
                else template.text(messages[:asked], add_generation_prompt=True)
            )
        elif len(form.columns) == 2:
            rendering.prompt = template.text(form.messages(row, form.columns[:1]), add_generation_prompt=True)
        return rendering


def _empty_turn(messages: Sequence[Message]) -> Status:
    """A tool may return nothing, and a system prompt may be blank. The two speakers must say something."""
    spoken = [each for each in messages if each["role"] == "user" or (each["role"] == "assistant" and is_trained(each))]
    if not text_of(messages, "user").strip():
        return Status.EMPTY_INSTRUCTION
    if any(map(is_blank, spoken[:-1])) or (is_blank(spoken[-1]) and spoken[-1]["role"] == "user"):
        return Status.EMPTY_TURN
    return Status.EMPTY_RESPONSE if is_blank(spoken[-1]) else OK


def _check_size(value: object) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > MAX_ROW_CHARACTERS:
        raise UnusableRow(Status.TOO_LARGE)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UnusableRow(Status.MALFORMED, "Its text holds half of a surrogate pair.") from None
