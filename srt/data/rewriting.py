"""A sample with a teacher's words in it: from the row where we can render that, and else by splicing its ids."""

from dataclasses import replace
from typing import TYPE_CHECKING

from srt.data.sample import IGNORED, OK, Row, Sample, Status, Tokens, UnusableRow, answer_places
from srt.data.tokens import Alignment, masked, masked_within

if TYPE_CHECKING:
    from srt.data.encoding import Encoder


def rewritten(encoder: "Encoder", original: Sample, response: str, instruction: str | None) -> Sample:
    row = {key: value for key, value in original.row.items() if key not in ("input_ids", "labels")}
    (ours,) = encoder.encode([row], [original.index])
    alignment = Alignment(ours.ids, original.ids)
    is_redated = encoder.renderer.prints_date and alignment.spans(ours.response_spans) is not None
    if not (ours.ids and (original.ids == ours.ids[: len(original.ids)] or is_redated)):
        return _spliced(encoder, original, response, instruction)
    try:
        (sample,) = encoder.encode([encoder.renderer.rewritten(row, response, instruction)], [original.index])
    except UnusableRow:
        return _spliced(encoder, original, response, instruction)
    is_masked_otherwise = original.labels != masked(original.ids, alignment.kept(ours.labels))
    if sample.status == OK and is_masked_otherwise:
        sample.labels = _masked_like(original, sample)
    if "input_ids" in original.row:
        sample.row = _with_tokens(sample.row, sample)
    return sample


def _spliced(encoder: "Encoder", original: Sample, response: str, instruction: str | None) -> Sample:
    """Where only ids are known, a new answer takes the place of the old one's."""
    if instruction is not None or original.truncated or original.status != OK:
        return Sample(original.index, original.row, status=Status.CANNOT_REWRITE)
    (start, stop), (answer,) = original.response_spans[-1], encoder.text_ids([response])
    messages = list(original.messages)
    messages[max(answer_places(messages), default=-1)] = {"role": "assistant", "content": response}
    sample = replace(
        original,
        ids=original.ids[:start] + answer + original.ids[stop:],
        labels=original.labels[:start] + answer + original.labels[stop:],
        response_spans=(*original.response_spans[:-1], (start, start + len(answer))),
        messages=messages,
    )
    sample.row = _with_tokens(original.row, sample)
    encoder.finish([sample])
    return sample


def _with_tokens(row: Row, sample: Sample) -> Row:
    """A pre-tokenized row, brought up to date."""
    labelled = [int(label != IGNORED) for label in sample.labels]
    masks = {"attention_mask": [1] * len(labelled), "completion_mask": labelled, "assistant_masks": labelled}
    tokens = {"input_ids": list(sample.ids), "labels": list(sample.labels)}
    return row | tokens | {column: mask for column, mask in masks.items() if column in row}


def _masked_like(original: Sample, rewrite: Sample) -> Tokens:
    """Labels for the rewrite of a row that a script has masked in its own way."""
    if IGNORED not in original.labels:
        return rewrite.ids
    start = rewrite.response_spans[-1][0]
    kept = Alignment(original.ids, rewrite.ids[:start]).kept(original.labels)
    return masked_within(masked(rewrite.ids, kept) + rewrite.ids[start:], rewrite.context_spans)
