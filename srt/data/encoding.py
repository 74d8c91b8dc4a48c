"""Rows to samples: their ids and labels, and where the answers lie in them."""

import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from srt.data.chat import BoundTemplate, reasoning_of
from srt.data.forms import Chat, Pair
from srt.data.rendering import MAX_ROW_CHARACTERS, Renderer, Rendering
from srt.data.rewriting import rewritten
from srt.data.sample import (
    IGNORED,
    OK,
    Message,
    Row,
    Sample,
    Span,
    Status,
    Tokens,
    UnusableRow,
    answer_places,
    shared_length,
)
from srt.data.tokens import Alignment, masked, masked_within, token_spans

SPANS_COLUMN = "srt_spans"

# A row with one of these has a text, and keeps its place in a pool: a teacher may yet fill the gap.
GAPS = (Status.EMPTY_INSTRUCTION, Status.EMPTY_RESPONSE, Status.EMPTY_TURN)


@dataclass
class Encoder:
    renderer: Renderer
    max_length: int | None = None
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False

    def __post_init__(self) -> None:
        self.tokenizer = self.renderer.tokenizer
        if self.tokenizer.eos_token is None or not self.tokenizer.is_fast:
            raise ValueError("Scoring needs a fast tokenizer with an `eos_token`. Pass one as `processing_class`.")

    def encode(
        self, rows: Sequence[Row], indices: Sequence[int], examples: Sequence[Row] | None = None
    ) -> list[Sample]:
        """One sample for each row. The ids and labels of a row's example, or its own, win over those made here."""
        examples = examples or rows
        samples = [Sample(index, _unannotated(row)) for index, row in zip(indices, rows, strict=True)]
        self._tokenize(
            [each for each, example in zip(samples, examples, strict=True) if not self._recall(each, example)]
        )
        for sample, example in zip(samples, examples, strict=True):
            if example.get("input_ids") is not None:
                self.adopt(sample, example)
        self.finish([sample for sample in samples if sample.status == OK or sample.status in GAPS])
        return samples

    def tokenize(self, rows: Sequence[Row], indices: Sequence[int]) -> list[Sample]:
        """Samples with ids and labels, not yet cut to `max_length` or checked."""
        samples = [Sample(index, row) for index, row in zip(indices, rows, strict=True)]
        self._tokenize(samples)
        return samples

    def text_of(self, ids: Tokens) -> str:
        return str(self.tokenizer.decode(list(ids)))

    def text_ids(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokens of bare text, in which a special token's name is text too."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def text(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens, clean_up_tokenization_spaces=False))

    def adopt(self, sample: Sample, example: Row) -> None:
        """Give a tokenized sample the ids and labels that were made for it elsewhere."""
        sample.example = _unannotated(example)
        ids, labels = tuple(example["input_ids"]), labels_of(example)
        if len(ids) > MAX_ROW_CHARACTERS or len(ids) != len(labels):
            sample.status = Status.TOO_LARGE if len(ids) == len(labels) else Status.MALFORMED
            ids = labels = ()
        elif sample.status == Status.EXCLUDED or (sample.ids and not sample.is_trainable and sample.status in GAPS):
            labels = (IGNORED,) * len(ids)
        elif ids and ids == sample.ids[: len(ids)]:
            sample.truncated |= len(ids) < len(sample.ids)
            labels = masked_within(labels, sample.context_spans)
        elif ids:
            labels = self._locate(sample, ids, labels)
        if labels != labels_of(example):
            sample.example |= {"labels": list(labels)}
        sample.ids, sample.labels = ids, labels

    def rewritten(self, original: Sample, response: str, instruction: str | None = None) -> Sample:
        """A row's sample with a new last answer, masked as the original is."""
        return replace(rewritten(self, original, response, instruction), is_rewrite=True, example=None)

    def finish(self, samples: Sequence[Sample]) -> None:
        """Apply `max_length`, and give a row that has nothing to score its cause."""
        if not samples:
            return
        for sample, asked in zip(samples, self.text_ids([each.instruction.strip() for each in samples]), strict=True):
            limit = min(len(sample.ids), self.max_length or len(sample.ids))
            answered = bool(sample.response_spans)
            sample.truncated |= limit < len(sample.ids)
            spans = ((max(start, 1), min(stop, limit)) for start, stop in sample.response_spans)
            sample.response_spans = tuple((start, stop) for start, stop in spans if start < stop)
            sample.instruction_ids = asked[: self.max_length]
            answer = self.text(sample.response_ids)
            sample.response_bytes = len(answer.encode())
            if sample.status == OK and not asked:
                sample.status = Status.EMPTY_INSTRUCTION
            elif sample.status == OK and not answer.strip():
                sample.status = Status.RESPONSE_TRUNCATED if answered and sample.truncated else Status.EMPTY_RESPONSE

    def _recall(self, sample: Sample, example: Row) -> bool:
        """Fill in a sample from the note that `annotation` left in its example, unless the ids have changed since."""
        note, ids = example.get(SPANS_COLUMN), tuple(example.get("input_ids") or ())
        if not note or note[0] != _checksum(ids):
            return False
        try:
            sample.messages = self.renderer.messages(sample.row)
        except UnusableRow:
            return False
        spans = tuple(zip(note[3::2], note[4::2], strict=True))
        sample.ids, sample.truncated = ids, bool(note[1])
        sample.response_spans, sample.context_spans = spans[: note[2]], spans[note[2] :]
        return True

    def _tokenize(self, samples: Sequence[Sample]) -> None:
        rendered: list[tuple[Sample, Rendering]] = []
        for sample in samples:
            try:
                rendered.append((sample, self.renderer.render(sample.row)))
            except UnusableRow as error:
                sample.status, sample.detail = error.status, error.detail

        def wants_special_tokens(item: tuple[Sample, Rendering]) -> bool:
            bos = self.tokenizer.bos_token
            return not item[1].template and not (bos and item[1].text.startswith(bos))

        masks_prompt = self.completion_only_loss is not False
        for add_special_tokens, items in groupby(rendered, wants_special_tokens):
            group = list(items)
            prompts = [rendering.prompt for _, rendering in group if masks_prompt and rendering.prompt is not None]
            texts = [rendering.text for _, rendering in group]
            encodings = self.tokenizer(texts + prompts, add_special_tokens=add_special_tokens, verbose=False).encodings
            prompt_encodings = iter(encodings[len(texts) :])
            for (sample, rendering), encoding in zip(group, encodings, strict=False):
                sample.status, sample.messages, sample.ids = rendering.fault, rendering.messages, tuple(encoding.ids)
                offsets = encoding.offsets
                sample.response_spans = token_spans(offsets, rendering.spans)
                sample.context_spans = token_spans(offsets, rendering.context)
                prompt = tuple(next(prompt_encodings).ids) if masks_prompt and rendering.prompt is not None else ()
                self._label(sample, rendering, shared_length(prompt, sample.ids))

    def _label(self, sample: Sample, rendering: Rendering, prompt_length: int) -> None:
        labels = masked_within(sample.ids, [(0, prompt_length)])
        if self.assistant_only_loss and rendering.template:
            labels = masked(labels, self._assistant_mask(sample, rendering.template))
            sample.context_spans = tuple(_with_opening(span, labels, sample) for span in sample.context_spans)
        is_chat = isinstance(self.renderer.schema.form, Chat)
        if sample.status == Status.EMPTY_TURN or (is_chat and sample.status == Status.EMPTY_RESPONSE):
            labels = (IGNORED,) * len(labels)
        sample.labels = masked_within(labels, sample.context_spans)

    def _assistant_mask(self, sample: Sample, template: BoundTemplate) -> list[int]:
        """The template's own mask, but over reasoning too: some templates count a thought as part of the prompt."""
        mask = template.assistant_mask(sample.messages)
        for place, (start, stop) in zip(answer_places(sample.messages), sample.response_spans, strict=False):
            if thought := reasoning_of(sample.messages[place]):
                left_out = [sample.ids[position] for position in range(start, stop) if not mask[position]]
                if thought in self.text(left_out):
                    mask[start:stop] = [1] * (stop - start)
        return mask

    def _locate(self, sample: Sample, ids: Tokens, labels: Tokens) -> Tokens:
        """Find the answers in ids that differ from ours. Returns the labels, without any turn that is only context."""
        if sample.ids and self.renderer.schema.form:
            alignment = Alignment(sample.ids, ids)
            spans = alignment.spans(sample.response_spans)
            is_rendered_alike = isinstance(self.renderer.schema.form, Chat) or IGNORED not in labels[1:]
            if spans and is_rendered_alike and spans[0][0] < len(ids):
                sample.response_spans, sample.truncated = spans, alignment.is_cut
                sample.context_spans = alignment.spans(sample.context_spans) or ()
                return masked_within(labels, sample.context_spans)
        spans, messages = self._read_labels(ids, labels)
        if spans and spans[0][0] > 1:
            if type(self.renderer.schema.form) is not Pair or len(answer_places(sample.messages)) != len(spans):
                sample.messages = messages
            sample.status, sample.response_spans = OK, spans
            return labels
        answer = sample.response_ids[1:]  # its first token may have merged with another template
        found = (place for place in range(len(ids) - len(answer), 1, -1) if ids[place : place + len(answer)] == answer)
        if answer and (place := next(found, None)):
            sample.response_spans = ((place - 1, place + len(answer)),)
        else:
            sample.status = Status.RESPONSE_NOT_FOUND if IGNORED not in labels[1:] else Status.EMPTY_RESPONSE
        return labels

    def _read_labels(self, ids: Tokens, labels: Tokens) -> tuple[tuple[Span, ...], list[Message]]:
        """The answers and the conversation, taking each labelled run for an answer."""
        special = set(map(self.tokenizer.convert_tokens_to_ids, self.renderer.special_tokens))
        spans, position = [], 0
        messages: list[Message] = []
        for labelled, run in groupby(labels, lambda label: label != IGNORED):
            start, position = position, position + len(list(run))
            stop = next((place for place in range(start + 1, position) if labelled and ids[place] in special), position)
            text = self.text(ids[start:stop], skip_special_tokens=True)
            messages.append({"role": "assistant" if labelled else "user", "content": text})
            if labelled and text.strip():
                spans.append((start, stop))
        return tuple(spans), messages[:-1] if messages[-1]["role"] == "user" else messages


def annotation(sample: Sample, length: int | None) -> list[int]:
    """A note for a prepared row's `SPANS_COLUMN`, which spares rendering and tokenizing the row when it is drawn."""
    if sample.status != OK:
        return []
    ids, spans = sample.ids[:length], sample.response_spans + sample.context_spans
    is_cut = sample.truncated or len(ids) < len(sample.ids)
    return [_checksum(ids), int(is_cut), len(sample.response_spans), *(end for span in spans for end in span)]


def labels_of(example: Row) -> Tokens:
    if example.get("labels") is not None:
        return tuple(example["labels"] or example["input_ids"])
    labels = tuple(example["input_ids"])
    for column in ("completion_mask", "assistant_masks"):
        labels = masked(labels, example[column]) if example.get(column) else labels
    return labels


def _checksum(ids: Tokens) -> int:
    return zlib.crc32(array("q", ids))


def _unannotated(row: Row) -> Row:
    return {key: value for key, value in row.items() if key != SPANS_COLUMN}


def _with_opening(span: Span, labels: Tokens, sample: Sample) -> Span:
    """A turn's span, back to the start of what the template counts as the assistant's, such as an empty thought."""
    start, stop = span
    floor = max((end + 1 for _, end in sample.response_spans if end <= start), default=0)
    while start > floor and labels[start - 1] != IGNORED:
        start -= 1
    return start, stop
