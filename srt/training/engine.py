"""The engine behind both doors: it joins a trainer, and takes over the choice of rows when `train()` is called."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from srt.console import say
from srt.models import context_length, keep_4bit_trainable
from srt.options import CurationOptions
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.reflection.teacher import Teacher
from srt.selection.policies import Policy
from srt.training.data import Formatting, TrainingData
from srt.training.hub import keep_samples_private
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
        self.data = TrainingData(data, self.options, args)
        if self.data.raw is not None:
            self.options = with_actual_columns(self.options, self.data.raw)

    def connect_teacher(self) -> None:
        if self.options.curation_mode != "observe" and self.args.process_index == 0:
            self.reflection.connect()

    def attach(self, trainer: Any, prepared_by_us: bool) -> None:
        if hasattr(trainer, "srt_engine"):
            raise ValueError("This trainer is already curated. Use either SRTTrainer or one SRTCallback.")
        check_trainer(trainer)
        self.trainer = trainer
        trainer.train_dataset = self.data.adopt(trainer.train_dataset, formatting_of(trainer), prepared_by_us)
        trainer.srt_engine = self
        trainer.train = wraps(trainer.train)(partial(self._train, trainer.train))
        keep_4bit_trainable(trainer.model)
        keep_samples_private(trainer)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_trainer(self.trainer)
        pool = self.data.pool(
            self.trainer.train_dataset, formatting_of(self.trainer), context_length(self.trainer.model)
        )
        options = with_actual_columns(self.options, pool.source)
        if options.curation_mode == "observe" and self.reflection.has_teacher:
            say("`observe` trains on the rows as they are, so the teacher isn't called.")
        run = Run(self.trainer, pool, options, self.reflection, self.policy)
        return run.train(
            lambda resume_from_checkpoint: train(resume_from_checkpoint, *args, **kwargs), resume_from_checkpoint
        )


def formatting_of(trainer: Any) -> Formatting:
    return Formatting(trainer.processing_class, trainer._formatting_func, trainer.chat_template)
