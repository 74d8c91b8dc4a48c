"""Curation for a trainer that a script has already built."""

from typing import Any

from transformers import TrainerCallback
from trl import SFTTrainer

from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.selection.policies import Policy
from srt.training.engine import Engine


class SRTCallback(TrainerCallback):
    """`trainer.add_callback(SRTCallback(trainer, keep_ratio=0.5))`, before `trainer.train()`.

    `train_dataset` is the data as it was given to the trainer. Other keywords are `SRTConfig`'s curation options.
    """

    def __init__(
        self,
        trainer: Any,
        *,
        train_dataset: Any = None,
        teacher: TeacherFunction | None = None,
        policy: Policy | None = None,
        prompts: Prompts | None = None,
        rewrite_check: RewriteCheck | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(trainer, SFTTrainer):
            raise TypeError(f"SRTCallback needs an SFTTrainer or a subclass of it, not {type(trainer).__name__}.")
        # A callback's events see no batch and come too late to change the loader, so the engine joins the trainer now.
        engine = Engine(trainer.args, train_dataset, options, teacher, policy, prompts, rewrite_check)
        engine.connect_teacher()
        engine.attach(trainer, prepared_by_us=False)
