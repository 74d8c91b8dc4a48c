"""The user's rows on their way into a trainer, and from there into a pool to draw from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl import SFTConfig

from srt.console import say
from srt.data.encoding import Encoder
from srt.data.files import load_data, preview
from srt.data.forms import Pair
from srt.data.sample import Row
from srt.data.survey import check_usable, describe_lengths, encoder_for, sample_rows
from srt.options import ColumnOptions
from srt.training.pool import Pool, match_rows
from srt.training.prepare import numbered, tokenized

Rows = Dataset | IterableDataset
Processor = PreTrainedTokenizerBase | ProcessorMixin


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
        """`source` is the user's own rows, or None if they aren't at hand."""
        self.columns, self.args = columns, args
        self.raw = None if source is None else load_data(source, columns)

    def checked_processor(self, formatting: Formatting) -> Processor:
        """Try the rows on the tokenizer, before the model is loaded. Returns the processor to train with."""
        encoder = self._encoder(self.raw, formatting)
        renderer = encoder.renderer
        if self.args.chat_template_path:  # TRL is about to replace the template
            if renderer.is_plain and type(renderer.schema.form) is Pair:
                raise ValueError("`chat_template_path` applies to conversations. Convert the rows to `messages` first.")
            return formatting.processor
        check_usable(sample_rows(self.raw, encoder))
        if not renderer.is_plain:
            return formatting.processor
        # It is saved with the model, which then gets its prompts in the form it was trained on.
        processor = copy.deepcopy(renderer.tokenizer)
        processor.chat_template = renderer.chat_template
        return processor

    def prepare(self, source: object, formatting: Formatting, packing: bool, by_trl: Callable[[Rows], Rows]) -> Rows:
        """A training or evaluation set, tokenized. `by_trl` is TRL's own preparation."""
        dataset, args = load_data(source, self.columns), self.args
        if "input_ids" in preview(dataset)[0]:
            return by_trl(numbered(dataset))
        try:
            encoder = self._encoder(dataset, formatting)
        except ValueError:  # an evaluation set needs no instruction and answer
            return by_trl(dataset)
        with args.main_process_first():
            dataset = tokenized(dataset, encoder, None if packing else args.max_length, args.dataset_num_proc)
        if packing:
            return by_trl(dataset)
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset

    def adopt(self, prepared: Rows, formatting: Formatting, prepared_by_us: bool) -> Rows:
        """Take note of a new trainer's rows. Returns those that it should train on."""
        if self.args.packing and self.raw is None:
            raise ValueError(
                "Packed rows can't be told apart. Pass the raw rows as SRTCallback(trainer, train_dataset=...)."
            )
        self._adopted, self._prepared_by_us = prepared, prepared_by_us
        if not prepared_by_us:  # this refuses data with no instruction and answer
            self._encoder(prepared if self.raw is None else self.raw, formatting)
        return prepared

    def pool(self, prepared: Rows, formatting: Formatting, context: int | None) -> Pool:
        """The rows as they are when training begins, since scripts change `train_dataset` after construction."""
        raw, is_unchanged = self.raw, prepared is self._adopted
        if self.args.packing and not is_unchanged:
            raise ValueError("Packed rows were changed after packing. Change the rows first, or turn off `packing`.")
        pool = None
        if raw is not None:
            encoder = self._encoder(raw, formatting, context)
            if self.args.packing or (self._prepared_by_us and is_unchanged and not isinstance(raw, Dataset)):
                pool = Pool(raw, encoder)
            elif isinstance(raw, Dataset) and isinstance(prepared, Dataset):
                indices = match_rows(raw, prepared, encoder)
                pool = None if indices is None else Pool(raw, encoder, prepared, indices)
        if pool is None:
            cause = (
                "No raw `train_dataset` was given"
                if raw is None
                else "The trainer's rows can't be matched to the raw ones"
            )
            say(f"{cause}, so `index` counts the trainer's prepared rows, and any that it dropped aren't logged.")
            pool = Pool(prepared, self._encoder(prepared, formatting, context))
        samples = sample_rows(pool.source, pool.encoder)
        check_usable(samples)
        say(describe_lengths(samples, pool.encoder.max_length))
        return pool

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
