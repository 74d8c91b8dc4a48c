"""Rows to samples: the ids and labels that TRL would make, and where the answers lie in them."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from srt.data.forms import Pair
from srt.data.rendering import MAX_ROW_CHARACTERS, Renderer, Rendering
from srt.data.sample import IGNORED, OK, Row, Sample, Span, Tokens, UnusableRow, shared_length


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
        samples = self.tokenize(rows, indices)
        for sample, example in zip(samples, examples or rows, strict=True):
            if example.get("input_ids") is not None:
                sample.example = example
                self._adopt(sample, example)
        self._finish([sample for sample in samples if sample.status == OK])
        return samples

    def rewritten(self, original: Sample, response: str, instruction: str | None = None) -> Sample:
        """A row's sample with a new last answer, masked as the original is."""
        return replace(self._rewritten(original, response, instruction), is_rewrite=True, example=None)

    def _rewritten(self, original: Sample, response: str, instruction: str | None) -> Sample:
        row = {key: value for key, value in original.row.items() if key not in ("input_ids", "labels")}
        (ours,) = self.encode([row], [original.index])
        if ours.status == OK and original.ids == ours.ids[: len(original.ids)]:
            try:
                row = self.renderer.rewritten(row, response, instruction)
            except UnusableRow:
                return self._spliced(original, response, instruction)
            (sample,) = self.encode([row], [original.index])
            if sample.status == OK and original.labels != ours.labels[: len(original.labels)]:
                sample.labels = _masked_like(original, sample)
            if "input_ids" in original.row:
                sample.row = _with_tokens(sample.row, sample)
            return sample
        return self._spliced(original, response, instruction)

    def text_ids(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokens of bare text, in which a special token's name is text too."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def _spliced(self, original: Sample, response: str, instruction: str | None) -> Sample:
        """Where only ids are known, a new answer takes the place of the old one's."""
        if instruction is not None or original.truncated:
            return Sample(original.index, original.row, status="cannot_rewrite")
        (start, stop), (answer,) = original.response_spans[-1], self.text_ids([response])
        sample = replace(
            original,
            ids=original.ids[:start] + answer + original.ids[stop:],
            labels=original.labels[:start] + answer + original.labels[stop:],
            response_spans=(*original.response_spans[:-1], (start, start + len(answer))),
            messages=[*original.messages[:-1], {"role": "assistant", "content": response}],
        )
        sample.row = _with_tokens(original.row, sample)
        self._finish([sample])
        return sample

    def tokenize(self, rows: Sequence[Row], indices: Sequence[int]) -> list[Sample]:
        """Samples with ids and labels, not yet cut to `max_length` or checked."""
        samples = [Sample(index, row) for index, row in zip(indices, rows, strict=True)]
        rendered: list[tuple[Sample, Rendering]] = []
        for sample in samples:
            try:
                rendered.append((sample, self.renderer.render(sample.row)))
            except UnusableRow as error:
                sample.status = str(error)

        def wants_special_tokens(item: tuple[Sample, Rendering]) -> bool:
            bos = self.tokenizer.bos_token
            return not item[1].chat and not (bos and item[1].text.startswith(bos))

        for add_special_tokens, items in groupby(rendered, wants_special_tokens):
            group = list(items)
            masks_prompt = self.completion_only_loss is not False
            prompts = [rendering.prompt for _, rendering in group if masks_prompt and rendering.prompt is not None]
            texts = [rendering.text for _, rendering in group]
            encodings = self.tokenizer(texts + prompts, add_special_tokens=add_special_tokens, verbose=False).encodings
            prompt_encodings = iter(encodings[len(texts) :])
            for (sample, rendering), encoding in zip(group, encodings, strict=False):
                sample.messages = rendering.messages
                sample.labels = sample.ids = tuple(encoding.ids)
                sample.response_spans = _token_spans(encoding.offsets, rendering.spans)
                if masks_prompt and rendering.prompt is not None:
                    masked = shared_length(tuple(next(prompt_encodings).ids), sample.ids)
                    sample.labels = (IGNORED,) * masked + sample.ids[masked:]
                if self.assistant_only_loss and rendering.chat:
                    mask = self.tokenizer.apply_chat_template(
                        **rendering.chat, return_dict=True, return_assistant_tokens_mask=True
                    )["assistant_masks"]
                    sample.labels = _mask(sample.labels, mask)
        return samples

    def _adopt(self, sample: Sample, example: Row) -> None:
        ids = tuple(example["input_ids"])
        labels = tuple(example.get("labels") or ids)
        if example.get("labels") is None:
            for column in ("completion_mask", "assistant_masks"):
                labels = _mask(labels, example[column]) if example.get(column) else labels
        if len(ids) > MAX_ROW_CHARACTERS or len(ids) != len(labels):
            sample.status, sample.ids, sample.labels = "too_large" if len(ids) == len(labels) else "malformed", (), ()
            return
        if sample.status == OK and ids and ids == sample.ids[: len(ids)]:
            sample.truncated = len(ids) < len(sample.ids)
        elif ids:
            self._locate_in_ids(sample, ids, labels)
        sample.ids, sample.labels = ids, labels

    def _locate_in_ids(self, sample: Sample, ids: Tokens, labels: Tokens) -> None:
        """Ids that were made elsewhere: the labels show the answers, or else the row's own answer does."""
        special = set(self.tokenizer.convert_tokens_to_ids(list(self.renderer.special_tokens)))
        spans, messages, position = [], [], 0
        for labelled, run in groupby(labels, lambda label: label != IGNORED):
            start, position = position, position + len(list(run))
            stop = next((place for place in range(start + 1, position) if labelled and ids[place] in special), position)
            text = self.tokenizer.decode(ids[start:stop], skip_special_tokens=True)
            messages.append({"role": "assistant" if labelled else "user", "content": text})
            if labelled and text.strip():
                spans.append((start, stop))
        if spans and spans[0][0] > 1:
            while messages[-1]["role"] == "user":
                messages.pop()
            sample.status, sample.response_spans = OK, tuple(spans)
            sample.messages = (
                sample.messages if type(self.renderer.schema.form) is Pair and sample.messages else messages
            )
            return
        answer = sample.response_ids[1:]  # its first token may have merged with another template
        found = (place for place in range(len(ids) - len(answer), 1, -1) if ids[place : place + len(answer)] == answer)
        if answer and (place := next(found, None)):
            sample.response_spans = ((place - 1, place + len(answer)),)
        else:
            sample.status = "response_not_found" if IGNORED not in labels[1:] else "empty_response"

    def _finish(self, samples: Sequence[Sample]) -> None:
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
            answer = self.tokenizer.decode(sample.response_ids, clean_up_tokenization_spaces=False)
            sample.response_bytes = len(answer.encode())
            if not asked:
                sample.status = "empty_instruction"
            elif not answer.strip():
                sample.status = "response_truncated" if answered and sample.truncated else "empty_response"


def _with_tokens(row: Row, sample: Sample) -> Row:
    """A pre-tokenized row, brought up to date."""
    labelled = [int(label != IGNORED) for label in sample.labels]
    masks = {"attention_mask": [1] * len(labelled), "completion_mask": labelled, "assistant_masks": labelled}
    tokens = {"input_ids": list(sample.ids), "labels": list(sample.labels)}
    return row | tokens | {column: mask for column, mask in masks.items() if column in row}


def _mask(labels: Tokens, keep: Sequence[int]) -> Tokens:
    return tuple(label if kept else IGNORED for label, kept in zip(labels, keep, strict=False))


def _masked_like(original: Sample, rewrite: Sample) -> Tokens:
    """Labels for the rewrite of a row that a script has masked in its own way."""
    start, old_start = rewrite.response_spans[-1][0], original.response_spans[-1][0]
    if rewrite.ids[:start] == original.ids[:old_start]:
        return original.labels[:old_start] + rewrite.ids[start:]
    if IGNORED not in original.labels:
        return rewrite.ids
    shared = min(shared_length(original.ids, rewrite.ids), start)
    return original.labels[:shared] + (IGNORED,) * (start - shared) + rewrite.ids[start:]


def _token_spans(offsets: Sequence[Span], spans: Sequence[Span]) -> tuple[Span, ...]:
    """The tokens that overlap each span of characters. A token merged across a boundary belongs to the answer."""
    while offsets and offsets[-1] == (0, 0):  # tokens that the tokenizer appends
        offsets = offsets[:-1]
    found = (
        (
            bisect_right(offsets, start, key=lambda offset: offset[1]),
            bisect_left(offsets, stop, key=lambda offset: offset[0]),
        )
        for start, stop in spans
        if start < stop
    )
    return tuple((start, stop) for start, stop in found if start < stop)
