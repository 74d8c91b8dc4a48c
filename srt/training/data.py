"""The user's rows on their way into a trainer, and from there into a pool to draw from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import SFTConfig, pack_dataset

from srt.console import say
from srt.data.encoding import Encoder
from srt.data.files import load_data
from srt.data.forms import MEDIA_NAMES, Chat, Pair, Schema, UnknownFormError, columns_of, detect_form
from srt.data.sample import OK, Row
from srt.data.survey import check_usable, describe_lengths, describe_reading, describe_row, encoder_for, sample_rows
from srt.data.tables import Rows, plain, preview
from srt.options import ColumnOptions
from srt.training.adoption import Correction, is_misread, match_rows, with_lost_rows
from srt.training.pool import Pool
from srt.training.prepare import INDEX_COLUMN, numbered, tokenized, with_tokens

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin

_TRL_CHAT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages")


@dataclass(frozen=True)
class Formatting:
    """How a trainer turns rows into text and tokens."""

    processor: Processor
    function: Callable[[Row], str] | None = None
    chat_template: str | None = None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.processor.tokenizer if isinstance(self.processor, ProcessorMixin) else self.processor


class TrainingData:
    def __init__(self, source: object, columns: ColumnOptions, args: SFTConfig) -> None:
        """`source` is the user's own rows, or None if they aren't at hand. `raw` is what to hand to TRL for them."""
        self.columns, self.args = columns, args
        self._rows = None if source is None else load_data(source, columns)
        self.raw = None if self._rows is None else _acceptable_to_trl(self._rows, columns)

    def checked_processor(self, formatting: Formatting) -> Processor:
        """Try the rows on the tokenizer, before the model is loaded. Returns the processor to train with."""
        encoder = self._encoder(self._given, formatting)
        renderer = encoder.renderer
        if self.args.chat_template_path:  # TRL is about to replace the template
            if renderer.is_plain and type(renderer.schema.form) is Pair:
                raise ValueError("`chat_template_path` applies to conversations. Convert the rows to `messages` first.")
            return formatting.processor
        if renderer.is_plain or not self.args.assistant_only_loss:  # TRL may yet swap in a template for training
            check_usable(sample_rows(self._given, encoder))
        if not renderer.is_plain:
            return formatting.processor
        # It is saved with the model, which then gets its prompts in the form it was trained on.
        processor = copy.deepcopy(renderer.tokenizer)
        processor.chat_template = renderer.chat_template
        return processor

    def prepare(self, source: object, formatting: Formatting, packing: bool, by_trl: Callable[[Rows], Rows]) -> Rows:
        """A training or evaluation set, tokenized. `by_trl` is TRL's own preparation."""
        dataset, args = self._given if source is self.raw else load_data(source, self.columns), self.args
        if "input_ids" in preview(dataset)[0]:
            return by_trl(numbered(dataset))
        try:
            encoder = self._encoder(dataset, formatting)
        except UnknownFormError:  # an evaluation set needs no instruction and answer
            return by_trl(dataset)
        is_template_new = args.chat_template_path or args.assistant_only_loss
        if source is self.raw and is_template_new:
            check_usable(sample_rows(dataset, self._encoder(dataset, formatting)))
        with args.main_process_first():
            dataset = tokenized(dataset, encoder, None if packing else args.max_length, args.dataset_num_proc)
        if packing:
            return by_trl(dataset)
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset

    def adopt(self, prepared: Rows, formatting: Formatting, prepared_by_us: bool) -> Rows:
        """Take note of a new trainer's rows. Returns those that it should train on."""
        if self.args.packing and self._rows is None:
            raise ValueError(
                "Packed rows can't be told apart. Pass the raw rows as SRTCallback(trainer, train_dataset=...)."
            )
        if not prepared_by_us:
            put_right = self._repacked if self.args.packing else self._corrected
            with self.args.main_process_first():
                prepared = put_right(prepared, formatting)
        self._adopted, self._prepared_by_us = prepared, prepared_by_us
        return prepared

    def pool(self, prepared: Rows, formatting: Formatting, context: int | None) -> Pool:
        """The rows as they are when training begins, since scripts change `train_dataset` after construction."""
        rows, is_unchanged = self._rows, prepared is self._adopted
        if self.args.packing and not is_unchanged:
            raise ValueError("Packed rows were changed after packing. Change the rows first, or turn off `packing`.")
        pool = None
        if rows is not None:
            encoder = self._encoder(rows, formatting, context)
            if self.args.packing or (self._prepared_by_us and is_unchanged and not isinstance(rows, Dataset)):
                pool = Pool(rows, encoder)
            elif isinstance(rows, Dataset) and (indices := self._match(rows, prepared, encoder)) is not None:
                pool = Pool(rows, encoder, cast(Dataset, prepared), indices)
        if pool is None:
            cause = (
                "No raw `train_dataset` was given"
                if rows is None
                else "The trainer's rows can't be matched to the raw ones"
            )
            say(f"{cause}, so `index` counts the trainer's prepared rows, and any that it dropped aren't logged.")
            pool = Pool(prepared, self._encoder(prepared, formatting, context))
        _introduce(pool)
        return pool

    def _corrected(self, prepared: Rows, formatting: Formatting) -> Rows:
        """TRL's rows, with ours in place of any that it misread."""
        rows, args = prepared if self._rows is None else self._rows, self.args
        encoder = self._encoder(rows, formatting)  # this refuses data with no instruction and answer
        is_transformed = isinstance(prepared, Dataset) and prepared.format["type"] == "custom"
        first = preview(prepared)
        if is_transformed or not _may_be_misread(encoder) or (first and "input_ids" not in first[0]):
            return prepared
        if not first and self._rows is not None:  # a template that knows none of the roles has left TRL nothing
            return self.prepare(self.raw, formatting, packing=False, by_trl=lambda rows: rows)
        if isinstance(self._rows, Dataset) and (indices := self._match(self._rows, prepared, encoder)) is not None:
            check_usable(sample_rows(rows, encoder))
            correction = Correction(encoder, plain(self._rows), indices)
            corrected = with_tokens(prepared, correction, args.max_length, args.dataset_num_proc)
            return with_lost_rows(cast(Dataset, corrected), plain(self._rows), indices, encoder)
        correction = Correction(self._encoder(prepared, formatting))
        return with_tokens(prepared, correction, args.max_length, args.dataset_num_proc).remove_columns(INDEX_COLUMN)

    def _repacked(self, packed: Rows, formatting: Formatting) -> Rows:
        """Packed rows can't be mended one by one, so they are packed again if TRL has misread any."""
        rows, args = self._given, self.args
        encoder = self._encoder(rows, formatting)
        if not _may_be_misread(encoder) or (isinstance(rows, Dataset) and not is_misread(rows, encoder)):
            return packed
        check_usable(sample_rows(rows, encoder))
        tokens: Any = tokenized(rows, encoder, None, args.dataset_num_proc).select_columns(["input_ids", "labels"])
        tokens = tokens.shuffle(seed=args.seed) if args.shuffle_dataset else tokens
        return pack_dataset(tokens, cast(int, args.max_length), args.packing_strategy)

    def _match(self, rows: Dataset, prepared: Rows, encoder: Encoder) -> np.ndarray | None:
        if not isinstance(prepared, Dataset):
            return None
        try:
            own_schema = Schema.detect(preview(prepared), self.columns, self.args.dataset_text_field)
        except UnknownFormError:
            own_schema = None
        return match_rows(rows, prepared, encoder, own_schema)

    @property
    def _given(self) -> Rows:
        assert self._rows is not None, "only a callback can be without the user's rows"
        return self._rows

    def _encoder(self, dataset: Rows, formatting: Formatting, context: int | None = None) -> Encoder:
        return encoder_for(
            dataset,
            formatting.tokenizer,
            self.columns,
            text_field=self.args.dataset_text_field,
            formatting_func=formatting.function,
            chat_template=formatting.chat_template,
            max_length=self.args.max_length or context,
            completion_only_loss=self.args.completion_only_loss,
            assistant_only_loss=self.args.assistant_only_loss,
        )


def _introduce(pool: Pool) -> None:
    """Say how the rows are read, and refuse a pool that mostly can't be."""
    say(describe_reading(pool.source, pool.encoder))
    samples = sample_rows(pool.source, pool.encoder)
    check_usable(samples)
    say(describe_lengths(samples, pool.encoder.max_length))
    if shown := next((sample for sample in pool.reference() if sample.status == OK), None):
        say(describe_row(shown, pool.encoder))


def _may_be_misread(encoder: Encoder) -> bool:
    schema = encoder.renderer.schema
    return isinstance(schema.form, Chat) or bool(schema.weights or (schema.form and schema.form.system))


def _acceptable_to_trl(rows: Rows, columns: ColumnOptions) -> Rows:
    """TRL's constructor judges data by its first row, before we prepare any.

    It takes an empty `images` for pictures, and knows a conversation only as `messages` with `role`.
    """
    first = preview(rows)
    if not first or "input_ids" in first[0]:
        return rows
    is_chat = isinstance(detect_form(first, columns), Chat)
    hidden = [name for name in columns_of(first) if name in MEDIA_NAMES or (is_chat and name in _TRL_CHAT_COLUMNS)]
    if not (is_chat or hidden):
        return rows
    shown = partial(_shown_to_trl, hidden, is_chat)
    if isinstance(rows, Dataset):
        return rows.with_transform(shown)
    return rows.map(shown, batched=True, remove_columns=hidden)


def _shown_to_trl(hidden: list[str], is_chat: bool, batch: dict[str, list]) -> dict[str, list]:
    count = len(next(iter(batch.values())))
    turns = {"messages": [[{"role": "user", "content": ""}]] * count} if is_chat else {}
    return {name: values for name, values in batch.items() if name not in hidden} | turns
