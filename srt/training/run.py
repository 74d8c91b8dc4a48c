"""One call of `train()`: its parts put together, and taken through the trainer's events."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from srt.console import say, warn
from srt.curation.curator import Curator, Lesson
from srt.curation.examiner import Depth, Examiner
from srt.curation.queue import RewriteQueue
from srt.curation.rewriting import Rewriting
from srt.curation.schedule import Schedule
from srt.data.tables import numbered_rows
from srt.distributed import Ranks
from srt.models import context_length
from srt.options import Mode, Reason, SelectionPolicy
from srt.patching import replaced
from srt.reporting.records import StepRecord
from srt.scoring.reference import Reference
from srt.scoring.scores import Scorer
from srt.scoring.student import Student
from srt.selection.repeats import Repeats, stock_texts
from srt.selection.selector import Selector
from srt.training import checkpoints
from srt.training.announce import announce_plan, announce_stock_texts
from srt.training.card import curation_section
from srt.training.journal import Journal
from srt.training.passes import Leeway, TrainingPass
from srt.training.refusals import is_stock, with_actual_columns
from srt.training.setup import Setup, formatting_of
from srt.training.windows import Windows
from srt.upstream import BuiltTrainer, incompatibility

_REFERENCE_ROWS = 512
_STREAM_LOOK_AHEAD = 8  # times as many, since a stream may be sorted


class TrainingRun(TrainerCallback):
    def __init__(self, trainer: BuiltTrainer, setup: Setup) -> None:
        self.trainer, self.setup, args = trainer, setup, trainer.args
        self.ranks = Ranks(args.process_index, args.world_size)
        self.pool = setup.data.pool(trainer.train_dataset, formatting_of(trainer), context_length(trainer.model))
        self.options = with_actual_columns(setup.options, self.pool.source)
        self.observes = self.options.curation_mode == Mode.OBSERVE
        self.windows = Windows(trainer, self.pool, self.options)
        self.reference = None if self.options.curation_mode == Mode.OFF else self._reference()
        repeats = Repeats(self.reference.samples) if self.reference and self.ranks.is_main else None
        self.overrides = setup.overrides.matched(numbered_rows(self.pool.source, setup.overrides.marks))
        self.selector = Selector(self.options, setup.policy, setup.rules, repeats, args.packing, self.overrides)
        self.journal = Journal(trainer, self.options, self.selector, self.pool)
        self._this_step = ExitStack()
        self._last_loss = torch.zeros((), device=args.device)
        self._is_in_step = False

    @contextmanager
    def running(self, resume_from: str | bool | None) -> Iterator[str | None]:
        """Gives the checkpoint that the trainer is to resume from."""
        trainer = self.trainer
        checkpoint, self._saved = self.ranks.from_main(lambda: self._open(resume_from))
        announce_plan(self.options, self.windows, trainer.args)
        with ExitStack() as stack:
            if not self.observes and is_stock(trainer, "compute_loss"):  # TRL's loss divides by the count it is given
                stack.enter_context(replaced(trainer, loss_is_scaled_for_ga=True, model_accepts_loss_kwargs=True))
            stack.enter_context(self.journal.monitor.attached())
            trainer.add_callback(self)
            stack.callback(trainer.remove_callback, self)
            stack.callback(self._this_step.close)
            try:
                yield str(checkpoint) if checkpoint else None
            except BaseException:
                self.journal.close(wait=0)
                raise
            self.journal.close(self.options.teacher_final_wait)
        self.ranks.from_main(self.journal.conclude)

    def on_train_begin(self, *_: object, **__: object) -> None:
        """The trainer has now placed and sharded the model, and knows its step."""
        trainer, options, step = self.trainer, self.options, self.trainer.state.global_step
        self.student = Student(trainer.model, options.scoring_token_budget, self.ranks, trainer.accelerator.autocast)
        self.student.keep_head_gathered()
        self.leeway = Leeway.of(trainer, self.student)
        examiner = self._examiner(self.reference) if self.reference else None
        if examiner and self._saved:
            examiner.load_state_dict(self._saved["examiner"])
        rewriting = None
        if examiner and self.setup.calls_teacher:
            queue = self.journal.queue
            schedule = Schedule(queue, options, self.selector, self.windows.after(step)) if queue else None
            rewriting = Rewriting(schedule, examiner, self.ranks)
        self.curator = Curator(examiner, self.selector, rewriting, self.ranks, trainer.args.seed)
        self._upcoming = self.windows.after(step)

    def begin_step(self, micro_batches: int) -> TrainingPass:
        """Take a step as far as its training pass. In `observe`, that has no rows."""
        self._step, self._is_in_step = self.curator.step(next(self._upcoming)), True
        lesson = next(self._step)
        assert isinstance(lesson, Lesson)
        lesson = Lesson([], None) if self.observes else lesson
        self.training_pass = TrainingPass(self.trainer, self.student, self.leeway, lesson, micro_batches, self.ranks)
        return self.training_pass

    def logged_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """A step with no rows repeats the last loss in the log, where a zero would look like a breakthrough."""
        if not self.training_pass.is_finished:
            return loss
        self._last_loss = self._last_loss if self.training_pass.is_empty else loss
        return self._last_loss

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        if not self._is_in_step:
            raise incompatibility("the trainer took a step without calling `get_batch_samples`")
        if not self.training_pass.is_finished:
            raise ValueError("Your `training_step` must call `super().training_step`, where curation weighs the rows.")
        if self.training_pass.is_empty and not self.observes:
            # Momentum and weight decay would move the weights even without a gradient.
            self._this_step.enter_context(replaced(self.trainer.optimizer, step=lambda *_, **__: None))

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        """No checkpoint can come between this and the step's count, so the logs never run ahead of one."""
        self._this_step.close()
        record, self._is_in_step = self._step.send(self.training_pass.reviewed), False
        assert isinstance(record, StepRecord)
        self.ranks.from_main(lambda: self.journal.add(record))

    def on_evaluate(self, *_: object, **__: object) -> None:
        if self.ranks.is_main:
            self.journal.note_evaluations()

    def model_card(self) -> str | None:
        """What the model card says of the run so far. Only the main rank knows."""
        journal = self.journal
        if not journal.census.counts.candidates:
            return None
        return curation_section(self.options, self.setup.teacher, journal.census.counts, journal.teacher_reading())

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        def begin() -> None:
            examiner = self.curator.examiner
            own = {"step": self.trainer.state.global_step, "identity": self._identity}
            parts = {"selector": self.selector.state_dict(), "examiner": examiner and examiner.state_dict()}
            checkpoints.begin_checkpoint(folder, own | parts | self.journal.state_dict())

        with checkpoints.explaining_failure(folder):
            self.ranks.from_main(begin)
            yield

    def _reference(self) -> Reference:
        ahead = _STREAM_LOOK_AHEAD if self.pool.is_stream else 1
        samples = self.pool.reference(_REFERENCE_ROWS * ahead)
        return Reference(samples[:: -(-len(samples) // _REFERENCE_ROWS)], self.pool.encoder)

    def _examiner(self, reference: Reference) -> Examiner:
        options, has_teacher = self.options, self.setup.calls_teacher
        checks = options.selection_policy == SelectionPolicy.CALIBRATED or has_teacher
        if self.observes or not self.leeway.may_read:
            depth = Depth.WHOLE if checks else Depth.HEAD
        elif has_teacher and Reason.SUSPECT in options.reflect_on:
            depth = Depth.WHOLE
        else:
            depth = Depth.HEAD if has_teacher or self.selector.needs_scores_first else Depth.NONE
        return Examiner(Scorer(self.student, self.pool.encoder), reference, depth, options.needs_exact_scores, checks)

    def _open(self, resume_from: str | bool | None) -> tuple[Path | None, dict[str, Any]]:
        """On the main rank: find the checkpoint, and put the logs and the teacher's queue back as they were then."""
        args, journal = self.trainer.args, self.journal
        self._identity = {
            "data": self.pool.digest(),
            "max_length": args.max_length,
            "tokenizer": self.pool.rendering_digest(),
            "keep_ratio": self.options.keep_ratio,
            "curation_mode": self.options.curation_mode,
            "global batch size": self.windows.batch,
            "packing": args.packing,
            "seed": self.windows.seed,
        }
        checkpoint = checkpoints.find_checkpoint(resume_from, Path(str(args.output_dir))) if resume_from else None
        saved = checkpoints.read_state(checkpoint) if checkpoint else {}
        if checkpoint:
            checkpoints.check_same_run(saved["identity"], self._identity, checkpoint, self.pool.encoder.tokenizer)
            self.selector.load_state_dict(saved["selector"])
            self._recall_repeats()
        elif resume_from:
            warn("This run has no checkpoint yet, so it starts again. Its teacher's replies are kept.")
        shared = stock_texts(self.reference) if self.reference else []
        announce_stock_texts(shared)
        description = {"identity": self._identity, "options": vars(self.options), "stock_texts": shared}
        description["marks"] = [[index, *mark] for index, mark in self.overrides.marks.items()]
        journal.open(description, checkpoint, saved, is_restart=bool(resume_from))
        if self.setup.calls_teacher:
            journal.queue = RewriteQueue(
                self.setup.teacher, self.pool.encoder, journal.folder.teacher_cache, journal.lineage.run
            )
            journal.queue.resume(saved.get("step", 0))
            journal.queue.leave_alone(self.overrides.marks)
        elif self.setup.teacher.has_teacher:
            say(f"`{self.options.curation_mode}` trains on the rows as they are, so the teacher isn't called.")
        return checkpoint, saved

    def _recall_repeats(self) -> None:
        """The index of rows to compare with is too large for a checkpoint, and quick to make again."""
        if self.selector.repeats:
            for sample in self.pool.with_indices(self.selector.compared.counted()):
                self.selector.repeats.add(sample)
