"""What a user asks curation for, checked before any time is spent on it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from trl import SFTConfig, SFTTrainer

from srt import upstream
from srt.console import say
from srt.options import CurationOptions, Mode, Reason
from srt.reflection.teacher import Teacher
from srt.selection.decision import Policy, Rule
from srt.selection.overrides import Overrides
from srt.training.data import Formatting, TrainingData
from srt.training.refusals import check_arguments, with_actual_columns
from srt.upstream import BuiltTrainer


@dataclass(frozen=True)
class Setup:
    options: CurationOptions
    data: TrainingData
    teacher: Teacher
    policy: Policy | None
    rules: Sequence[Rule]

    def __post_init__(self) -> None:
        options = self.options
        if self.policy is not None and not callable(self.policy):
            raise TypeError("`policy` must be a function. To name a built-in one, set `selection_policy`.")
        if not (isinstance(self.rules, Sequence) and all(map(callable, self.rules))):
            raise TypeError("`rules` must be a list of functions.")
        needs_teacher = options.rewrite_share or Reason.SUSPECT in options.reflect_on
        if needs_teacher and options.curation_mode != Mode.OFF and not self.teacher.has_teacher:
            raise ValueError("`rewrite_share` and reflect_on='suspect' need a `teacher` or a `teacher_model`.")
        if self.data.raw is not None:
            with_actual_columns(options, self.data.raw)
        if options.overrides_file:
            say(self.overrides.describe())

    @cached_property
    def overrides(self) -> Overrides:
        return Overrides.read(self.options.overrides_file)

    @property
    def calls_teacher(self) -> bool:
        return self.teacher.has_teacher and self.options.calls_teacher

    def connect_teacher(self) -> None:
        if self.calls_teacher and self.data.args.process_index == 0:
            self.teacher.connect()


def read_options(args: SFTConfig, keywords: Mapping[str, object]) -> tuple[SFTConfig, CurationOptions]:
    """The options in force, and a config that states them. The user's own may serve other trainers, so it is copied."""
    upstream.require_hooks(SFTTrainer)
    check_arguments(args)
    options = CurationOptions.read_from(args, **keywords)
    options.check_curation()
    if keywords:
        args = copy.copy(args)
        vars(args).update({name: getattr(options, name) for name in keywords})
    return args, options


def formatting_of(trainer: BuiltTrainer) -> Formatting:
    return Formatting(trainer.processing_class, upstream.formatting_function(trainer), trainer.chat_template)
