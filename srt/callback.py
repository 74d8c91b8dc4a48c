"""Curation for a trainer that a script has already built."""

from collections.abc import Sequence
from os import PathLike
from typing import cast

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import SFTTrainer

from srt.console import warn
from srt.data.sample import Row
from srt.data.tables import Rows
from srt.reflection.chat import ChatBackend
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.reflection.teacher import Teacher
from srt.selection.decision import Policy, Rule
from srt.training.data import TrainingData
from srt.training.mixin import CurationMixin
from srt.training.refusals import check_trainer
from srt.training.setup import Setup, read_options

_ALREADY_CURATED = "This trainer is already curated. Use either SRTTrainer or one SRTCallback."


class SRTCallback(TrainerCallback):
    """Curates a trainer's runs for as long as it is among that trainer's callbacks.

    Args:
        trainer: An `SFTTrainer`, or a subclass of it.
        train_dataset: The rows as they were given to the trainer.
        teacher: A function that rewrites a row. To use a model, set `teacher_model` instead.
        policy: A function that ranks the rows that pass the checks.
        rules: Functions that each get a sample, and return None or a word for its fault.
        prompts: What a `teacher_model` is asked.
        rewrite_check: A function that can veto a rewrite.
        **options: Any curation option of `SRTConfig`.
    """

    def __init__(
        self,
        trainer: SFTTrainer,
        *,
        train_dataset: Rows | list[Row] | str | PathLike | None = None,
        teacher: TeacherFunction | ChatBackend | None = None,
        policy: Policy | None = None,
        rules: Sequence[Rule] = (),
        prompts: Prompts | None = None,
        rewrite_check: RewriteCheck | None = None,
        **options: object,
    ) -> None:
        if not isinstance(trainer, SFTTrainer):
            raise TypeError(f"SRTCallback needs an SFTTrainer or a subclass of it, not {type(trainer).__name__}.")
        if _callbacks_of(trainer) or (isinstance(trainer, CurationMixin) and not isinstance(trainer, _OnRequest)):
            raise ValueError(_ALREADY_CURATED)
        self._trainer = cast(_OnRequest, trainer)
        args, chosen = read_options(self._trainer.args, options)
        data = TrainingData(train_dataset, chosen, args)
        self.setup = Setup(chosen, data, Teacher(chosen, teacher, prompts, rewrite_check), policy, rules)
        check_trainer(self._trainer)
        self.setup.connect_teacher()
        # The loader is built and the checkpoint chosen before any event, so the overrides go in now, and lie dormant.
        if not isinstance(trainer, _OnRequest):
            trainer.__class__ = type(type(trainer).__name__, (_OnRequest, type(trainer)), {})
        self._trainer.args = args
        self._trainer.join(self.setup, prepared_by_us=False)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._trainer.curation_run is None:
            raise ValueError("Add an SRTCallback to the trainer that it was made for, and then call `trainer.train()`.")


class _OnRequest(CurationMixin):
    def curation_setup(self) -> Setup | None:
        callbacks = _callbacks_of(self)
        if len(callbacks) > 1:
            raise ValueError(_ALREADY_CURATED)
        if not callbacks:
            warn("This run isn't curated: the trainer's SRTCallback isn't among its callbacks. See `add_callback`.")
        return callbacks[0].setup if callbacks else None


def _callbacks_of(trainer: SFTTrainer) -> list[SRTCallback]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, SRTCallback)]
