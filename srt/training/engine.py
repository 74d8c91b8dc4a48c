"""The engine behind both doors: it joins a trainer, and takes over the choice of rows when `train()` is called."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from datasets import Dataset

from srt.console import say
from srt.data.encoding import Encoder
from srt.data.files import load_data
from srt.data.sample import Row
from srt.data.survey import check_usable, describe_lengths, encoder_for, sample_rows
from srt.models import context_length, keep_4bit_trainable
from srt.options import CurationOptions
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.reflection.teacher import Teacher
from srt.selection.policies import Policy
from srt.training.hub import keep_samples_private
from srt.training.pool import Pool, match_rows
from srt.training.run import Run
from srt.training.support import check_arguments, check_trainer, with_actual_columns


class Engine:
    def __init__(
        self,
        args: Any,
        data: Any,
        overrides: dict[str, Any],
        teacher: TeacherFunction | None,
        policy: Policy | None,
        prompts: Prompts | None,
        rewrite_check: RewriteCheck | None,
    ) -> None:
        """Checks all that can be checked without a model. `data` is the user's own rows, if they are at hand."""
        self.options = CurationOptions.read_from(args, **overrides)
        self.options.check_curation()
        check_arguments(args)
        if policy is not None and not callable(policy):
            raise TypeError("`policy` must be a function. To name a built-in one, set `selection_policy`.")
        self.args, self.policy = args, policy
        self.reflection = Teacher(self.options, teacher, prompts, rewrite_check)
        self.raw = None if data is None else load_data(data, self.options)
        if self.raw is not None:
            self.options = with_actual_columns(self.options, self.raw)

    def encoder(
        self,
        dataset: Any,
        tokenizer: Any,
        formatting_func: Callable[[Row], str] | None,
        chat_template: str | None = None,
    ) -> Encoder:
        return encoder_for(
            dataset,
            tokenizer,
            self.options,
            text_field=self.args.dataset_text_field,
            formatting_func=formatting_func,
            chat_template=chat_template,
            max_length=self.args.max_length,
            completion_only_loss=self.args.completion_only_loss,
            assistant_only_loss=self.args.assistant_only_loss,
        )

    def connect_teacher(self) -> None:
        if self.options.curation_mode != "observe" and self.args.process_index == 0:
            self.reflection.connect()

    def attach(self, trainer: Any, prepared_by_us: bool) -> None:
        if hasattr(trainer, "srt_engine"):
            raise ValueError("This trainer is already curated. Use either SRTTrainer or one SRTCallback.")
        check_trainer(trainer)
        if self.args.packing and self.raw is None:
            raise ValueError(
                "Packed rows can't be told apart. Pass the raw rows as SRTCallback(trainer, train_dataset=...)."
            )
        self.trainer, self.prepared_by_us, self.dataset_as_attached = trainer, prepared_by_us, trainer.train_dataset
        if not prepared_by_us:
            source = trainer.train_dataset if self.raw is None else self.raw
            with_actual_columns(self.options, source)
            self._trainer_encoder(source)  # it refuses data with no instruction and answer
        trainer.srt_engine = self
        trainer.train = wraps(trainer.train)(partial(self._train, trainer.train))
        keep_4bit_trainable(trainer.model)
        keep_samples_private(trainer)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_trainer(self.trainer)
        pool = self._pool()
        options = with_actual_columns(self.options, pool.source)
        if options.curation_mode == "observe" and self.reflection.has_teacher:
            say("`observe` trains on the rows as they are, so the teacher isn't called.")
        run = Run(self.trainer, pool, options, self.reflection, self.policy)
        return run.train(
            lambda resume_from_checkpoint: train(resume_from_checkpoint, *args, **kwargs), resume_from_checkpoint
        )

    def _trainer_encoder(self, dataset: Any) -> Encoder:
        trainer = self.trainer
        encoder = self.encoder(dataset, trainer._tokenizer, trainer._formatting_func, trainer.chat_template)
        encoder.max_length = encoder.max_length or context_length(trainer.model)
        return encoder

    def _pool(self) -> Pool:
        """The rows as they are now, since scripts change `train_dataset` after construction."""
        prepared, raw = self.trainer.train_dataset, self.raw
        is_unchanged = prepared is self.dataset_as_attached
        if self.args.packing and not is_unchanged:
            raise ValueError("Packed rows were changed after packing. Change the rows first, or turn off `packing`.")
        pool = None
        if raw is not None:
            encoder = self._trainer_encoder(raw)
            if self.args.packing or (self.prepared_by_us and is_unchanged and not isinstance(raw, Dataset)):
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
            pool = Pool(prepared, self._trainer_encoder(prepared))
        samples = sample_rows(pool.source, pool.encoder)
        check_usable(samples)
        say(describe_lengths(samples, pool.encoder.max_length))
        return pool
