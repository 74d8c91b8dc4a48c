"""Rows that TRL has prepared: which raw row each one is, and putting right those that it has misread.

TRL hands a template the turns as they are, so it may train on `human` headers, on a marked turn or without a tool call.
A script may also have changed TRL's ids or labels on purpose. Making TRL's version again tells the two apart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets

from srt.data.chat import TEMPLATE_ERRORS
from srt.data.encoding import Encoder, labels_of
from srt.data.forms import Chat, Completion, Schema
from srt.data.sample import IGNORED, Row, Sample, Status, Tokens, UnusableRow, shared_length
from srt.data.tables import plain, rows_at, rows_of
from srt.data.tokens import Alignment, masked, masked_within
from srt.data.values import as_text, from_cell
from srt.training.prepare import INDEX_COLUMN, has_a_place, token_columns

_CHUNK_ROWS = 1000
_MISREAD = (
    Status.EXCLUDED,
    Status.NOT_TEXT,
    Status.TEMPLATE_DROPS_TURN,
    Status.TEMPLATE_DROPS_TOOL_CALL,
    Status.TEMPLATE_DROPS_REASONING,
)


@dataclass
class Correction:
    """Tokenizes prepared rows. With no `raw` data, it reads each from the columns that TRL has left in it."""

    encoder: Encoder
    raw: Dataset | None = None
    indices: np.ndarray | None = None

    def __call__(self, examples: list[Row], positions: Sequence[int]) -> list[Sample]:
        rows, indices = examples, positions
        if self.raw is not None and self.indices is not None:
            indices = self.indices[positions].tolist()
            rows = rows_at(self.raw, indices)
        samples = self.encoder.tokenize(rows, indices)
        is_users_own = self.raw is not None and "input_ids" in self.raw.column_names
        for sample, example in zip(samples, examples, strict=True):
            if is_users_own or not (sample.status in _MISREAD or self._replaces(sample, example)):
                self.encoder.adopt(sample, example)
        return samples

    def _replaces(self, sample: Sample, example: Row) -> bool:
        """Whether the example has TRL's ids, and they are wrong. If so, the sample takes a script's mask from it."""
        ids, labels, limit = tuple(example["input_ids"]), labels_of(example), self.encoder.max_length
        if not sample.ids or ids == sample.ids[: len(ids)]:
            return False
        stock_ids, stock_labels = (each[:limit] for each in as_trl_reads(sample.row, self.encoder))
        if stock_ids == sample.ids[:limit] or not (ids == stock_ids or self.encoder.renderer.prints_date):
            return False
        if labels != masked(ids, Alignment(stock_ids, ids).kept(stock_labels)):
            kept = Alignment(ids, sample.ids).kept(labels, sample.response_spans)
            sample.labels = masked(sample.labels, kept)
        return True


def as_trl_reads(row: Row, encoder: Encoder) -> tuple[Tokens, Tokens]:
    """The ids and labels that TRL makes of a row with turns or a prompt. For other forms, nothing."""
    tokenizer, form = encoder.tokenizer, encoder.renderer.schema.form
    prompt: Sequence[int] = ()
    if isinstance(form, Completion):
        asked, answer = as_text(row[form.instruction]), as_text(row[form.response]).removesuffix(tokenizer.eos_token)
        special = not (tokenizer.bos_token and asked.startswith(tokenizer.bos_token))
        prompt, ids = tokenizer([asked, asked + answer + tokenizer.eos_token], add_special_tokens=special)["input_ids"]
        mask = [1] * len(ids)
    elif isinstance(form, Chat):
        names = {"from": "role", "value": "content"}
        try:
            sides = [form.turns(row, column) for column in form.columns]
            turns = [{names.get(key, key): value for key, value in turn.items()} for side in sides for turn in side]
            settings = {"chat_template": encoder.renderer.chat_template, "tools": from_cell(row.get("tools")) or None}
            apply: Callable[..., Any] = tokenizer.apply_chat_template
            apply = partial(apply, **settings | (row.get("chat_template_kwargs") or {}))
            whole = apply(turns, return_dict=True, return_assistant_tokens_mask=encoder.assistant_only_loss)
            if len(sides) == 2:
                prompt = apply(turns[: len(sides[0])], add_generation_prompt=True, return_dict=False)
        except (*TEMPLATE_ERRORS, UnusableRow):
            return (), ()
        ids, mask = whole["input_ids"], whole.get("assistant_masks") or [1] * len(whole["input_ids"])
    else:
        return (), ()
    unlabelled = 0 if encoder.completion_only_loss is False else shared_length(prompt, ids)
    return tuple(ids), masked_within(masked(tuple(ids), mask), [(0, unlabelled)])


def with_lost_rows(corrected: Dataset, raw: Dataset, present: np.ndarray, encoder: Encoder) -> Dataset:
    """Bring back the conversations in which TRL found nothing to train on, but none that a script took out."""
    missing = np.setdiff1d(np.arange(len(raw)), present).tolist()
    if not missing or not isinstance(encoder.renderer.schema.form, Chat) or "input_ids" in raw.column_names:
        return corrected
    limit, rows = encoder.max_length, zip(missing, _rows(raw.select(missing)), strict=True)
    lost = [index for index, row in rows if set(as_trl_reads(row, encoder)[1][:limit]) <= {IGNORED}]
    samples = [each for each in encoder.tokenize(rows_at(raw, lost), lost) if has_a_place(each, limit)]
    if not samples:
        return corrected
    columns = token_columns(samples, limit)
    found = Dataset.from_dict(columns, corrected.select_columns(list(columns)).features)
    return concatenate_datasets([corrected, found])


def is_misread(raw: Dataset, encoder: Encoder) -> bool:
    """Whether TRL trains on any row otherwise than we do."""
    for chunk in plain(raw).iter(_CHUNK_ROWS):
        for sample in encoder.tokenize(rows := rows_of(chunk), range(len(rows))):
            stock = as_trl_reads(sample.row, encoder)
            if sample.status in _MISREAD or (stock[0] and stock != (sample.ids, sample.labels)):
                return True
    return False


def match_rows(raw: Dataset, prepared: Dataset, encoder: Encoder, own_schema: Schema | None) -> np.ndarray | None:
    """Each prepared row's place in the raw data, or None if some have none.

    Rows are known by their words where the prepared ones still have them, in `own_schema`, and else by their ids.
    """
    raw, prepared, limit = plain(raw), plain(prepared), encoder.max_length
    if INDEX_COLUMN in prepared.column_names:
        return np.asarray(prepared.with_format("arrow")[INDEX_COLUMN][:], dtype=np.int32)
    schema, eos = encoder.renderer.schema, encoder.tokenizer.eos_token
    if schema.form and own_schema and own_schema.form:
        known = (_words(row, schema, eos) for row in _rows(raw))
        if (indices := _pair_off(known, (_words(row, own_schema, eos) for row in _rows(prepared)))) is not None:
            return indices
    wanted = [hash(tuple(row["input_ids"][:limit])) for row in _rows(prepared.select_columns("input_ids"))]
    indices = _pair_off((hash(ids[:limit]) for ids in source_ids(raw, encoder)), wanted)
    if indices is None:
        indices = _pair_off((hash(as_trl_reads(row, encoder)[0][:limit]) for row in _rows(raw)), wanted)
    return indices


def source_ids(source: Dataset, encoder: Encoder) -> Iterator[Tokens]:
    for chunk in source.iter(_CHUNK_ROWS):
        if "input_ids" in chunk:
            yield from (tuple(ids or ()) for ids in chunk["input_ids"])
        else:
            rows = rows_of(chunk)
            yield from (sample.ids for sample in encoder.tokenize(rows, range(len(rows))))


def _rows(dataset: Dataset) -> Iterator[Row]:
    return (row for chunk in dataset.iter(_CHUNK_ROWS) for row in rows_of(chunk))


def _words(row: Row, schema: Schema, eos: str) -> int:
    try:
        messages = schema.form.messages(row) if schema.form else []
    except UnusableRow:
        messages = []
    marks = (as_text(row.get(column)) for column in schema.weights)
    return hash((*marks, *(message["content"].removesuffix(eos) for message in messages)))


def _pair_off(known_keys: Iterable[int], wanted_keys: Iterable[int]) -> np.ndarray | None:
    known, wanted = np.fromiter(known_keys, np.int64), np.fromiter(wanted_keys, np.int64)
    if np.array_equal(known, wanted):
        return np.arange(len(known), dtype=np.int32)
    known_order, wanted_order = known.argsort(kind="stable"), wanted.argsort(kind="stable")
    known, wanted = known[known_order], wanted[wanted_order]
    first, end = known.searchsorted(wanted), known.searchsorted(wanted, side="right")
    if (first == end).any():
        return None
    copy_number = np.arange(len(wanted)) - wanted.searchsorted(wanted)  # equal rows pair off in order
    indices = np.empty(len(wanted), dtype=np.int32)
    indices[wanted_order] = known_order[np.minimum(first + copy_number, end - 1)]
    return indices
