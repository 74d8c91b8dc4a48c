"""One call of `train()`: the trainer's loop, fed by the curator."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from srt.console import say
from srt.curation.curator import Curator, Window
from srt.curation.health import NothingToLearnError, explain
from srt.curation.reflector import Reflector
from srt.data.sample import Sample
from srt.distributed import Ranks
from srt.options import CurationOptions
from srt.patching import replaced
from srt.reflection.teacher import Teacher
from srt.reporting.folder import RunFolder
from srt.scoring.scores import Scorer
from srt.scoring.screen import Screen
from srt.scoring.student import Student
from srt.selection.policies import Policy
from srt.training import checkpoints
from srt.training.announce import announce_plan, announce_result
from srt.training.batches import Batcher, MicroBatch
from srt.training.forward import allows_unpadded, is_stock, keep_head_gathered, unpadded, weighted
from srt.training.monitor import Monitor
from srt.training.pool import Pool
from srt.training.windows import Windows


class Run:
    def __init__(
        self,
        trainer: Any,
        pool: Pool,
        options: CurationOptions,
        reflection: Teacher,
        policy: Policy | None,
    ) -> None:
        self.trainer, self.args, self.pool, self.options = trainer, trainer.args, pool, options
        self.reflection = reflection
        self.ranks = Ranks(self.args.process_index, self.args.world_size)
        self.observes = options.curation_mode == "observe"
        self.curator = Curator(
            options, policy, self.args.seed, self.ranks, reflection.has_teacher and not self.observes
        )
        self.windows, self.batcher = Windows(trainer, pool, options), Batcher(trainer, self.ranks)
        self.folder = RunFolder.of(self.args.output_dir)
        self.monitor = Monitor(trainer, options, wandb_id=None)
        self.reference = pool.reference()
        self.id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self._allows_unpadded = allows_unpadded(trainer)
        self._this_step = ExitStack()
        self._skipped_loss = self._step_loss = torch.zeros((), device=self.args.device)

    def train(self, train: Callable[..., Any], resume_from: Any) -> Any:
        checkpoint, state = self.ranks.from_main(lambda: self._open(resume_from))
        if state:
            self.curator.load_state_dict(state["curator"])
        announce_plan(self.options, self.windows, self.args)
        try:
            with self._attached():
                result = train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except BaseException:
            self._close(wait=0)
            raise
        self._close(self.options.teacher_final_wait)
        self.ranks.from_main(self._conclude)
        return result

    def _open(self, resume_from: Any) -> tuple[Path | None, dict[str, Any]]:
        checkpoint = checkpoints.find_checkpoint(resume_from, self.args.output_dir) if resume_from else None
        state = checkpoints.read_state(checkpoint) if checkpoint else {}
        if checkpoint:
            checkpoints.check_same_run(state["identity"], self._identity, checkpoint)
            self.id, self.monitor.wandb_id = state["run"], state["wandb_id"]
        elif resume_from:
            say("The run had no checkpoint yet, so it starts again. Its teacher's replies are kept.")
            earlier = self.folder.description()
            self.id = earlier["run"] if earlier.get("identity") == self._identity else self.id
        description = {
            "run": self.id,
            "identity": self._identity,
            "options": vars(self.options),
        }
        self.folder.begin(
            description, state.get("log_sizes", {}), RunFolder.of(checkpoint.parent) if checkpoint else None
        )
        description |= self.pool.record(self.folder.path)
        self.folder.begin(description, state.get("log_sizes", {}))
        if self.curator.has_teacher:
            cache = self.folder.teacher_cache
            self.curator.reflector = Reflector(
                self.reflection, self.pool.encoder, self.options.reflect_on, cache, self.id
            )
            self.curator.reflector.resume(state.get("step", 0))
        return checkpoint, state

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """What must stay the same for a resumed run to be the same run."""
        return {
            "data": self.pool.digest(),
            "max_length": self.args.max_length,
            "tokenizer": self.pool.rendering_digest(),
            "keep_ratio": self.options.keep_ratio,
            "curation_mode": self.options.curation_mode,
            "global batch size": self.windows.batch,
            "packing": self.args.packing,
            "seed": self.windows.seed,
        }

    @contextmanager
    def _attached(self) -> Iterator[None]:
        trainer = self.trainer
        changes: dict[str, Any] = {
            "_save_checkpoint": partial(self._save_checkpoint, trainer._save_checkpoint),
            "_save_rng_state": partial(self._save_rng_state, trainer._save_rng_state),
            "get_batch_samples": partial(self._get_batch_samples, trainer.get_batch_samples),
        }
        if not self.observes:
            changes["get_train_dataloader"] = self.windows.placeholder_loader
            changes["training_step"] = partial(self._training_step, trainer.training_step)
            if is_stock(trainer, "compute_loss"):  # TRL's loss always divides by the count that it is given
                changes |= {"loss_is_scaled_for_ga": True, "model_accepts_loss_kwargs": True}
        with replaced(trainer, **changes), self._this_step, ExitStack() as stack:
            if self.ranks.is_main:
                stack.enter_context(self.monitor.attached())
            yield

    @cached_property
    def _screen(self) -> Screen:
        """Made at the first step, once the trainer has placed and sharded the model."""
        keep_head_gathered(self.trainer.model)
        student = Student(
            self.trainer.model, self.options.scoring_token_budget, self.ranks, self.trainer.accelerator.autocast
        )
        return Screen(Scorer(student, self.pool.encoder), self.reference)

    @cached_property
    def _upcoming(self) -> Iterator[Window]:
        return self.windows.after(self.trainer.state.global_step)

    def _curate(self) -> list[tuple[Sample, float]]:
        kept, record = self.curator.curate(next(self._upcoming), self._screen)
        if self.ranks.is_main:
            record.write_to(self.folder)
            self.monitor.add(record)
        self.ranks.from_main(self.curator.health.stop_if_starved)
        return kept

    def _get_batch_samples(self, stock: Callable[..., Any], loader: Any, count: int, device: torch.device) -> Any:
        trainer = self.trainer
        self._this_step.close()
        if trainer.state.global_step >= trainer.state.max_steps:  # resumed from the last checkpoint
            trainer.control.should_training_stop = True
            return [], None
        if self.observes:
            batches, tokens = stock(loader, count, device)
            if batches:
                self._curate()
            return batches, tokens

        batches, tokens = self.batcher.micro_batches(self._curate(), count)
        if not tokens:
            # Momentum and weight decay would move the weights even without a gradient.
            self._this_step.enter_context(replaced(trainer.optimizer, step=lambda *_, **__: None))
            self._this_step.enter_context(
                replaced(trainer, _clip_grad_norm=lambda _: 0.0, _get_grad_norm=lambda *_, **__: 0.0)
            )
        # A step with no rows repeats the last loss in the log, where a zero would look like a breakthrough.
        self._skipped_loss = self._step_loss * (0 if tokens else 1 / count)
        self._step_loss = torch.zeros_like(self._step_loss)
        if not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
            return batches, None
        # Without `average_tokens_across_devices`, nothing makes up for the averaging of gradients over ranks.
        return batches, torch.tensor(
            tokens / (1 if self.args.average_tokens_across_devices else self.ranks.count), device=device
        )

    def _training_step(
        self, stock: Callable[..., Any], model: Any, batch: MicroBatch, tokens: Any = None
    ) -> torch.Tensor:
        loss = self._skipped_loss
        if not batch.is_skipped:
            with ExitStack() as stack:
                if self._allows_unpadded:
                    stack.enter_context(unpadded(self._screen.scorer.student, batch))
                if batch.weights is not None:
                    stack.enter_context(weighted(self.trainer.model, batch.weights))
                loss = stock(model, dict(batch), tokens)
        self._step_loss = self._step_loss + loss
        return loss

    def _save_checkpoint(self, stock: Callable[..., None], model: Any, trial: Any) -> None:
        step = self.trainer.state.global_step
        folder = Path(self.trainer._get_output_dir(trial), f"checkpoint-{step}")

        def state() -> dict[str, Any]:
            own = {"run": self.id, "step": step, "identity": self._identity, "wandb_id": self.monitor.wandb_id}
            return own | {"curator": self.curator.state_dict(), "log_sizes": self.folder.sync()}

        def save() -> None:
            self.ranks.from_main(lambda: checkpoints.begin_checkpoint(folder, state()))
            stock(model, trial)

        checkpoints.explaining_failure(folder, save)

    def _save_rng_state(self, stock: Callable[[str], None], folder: str) -> None:
        stock(folder)
        self.ranks.gather(None)  # the main rank marks the checkpoint as whole next, so every rank must be done

    def _close(self, wait: float) -> None:
        if reflector := self.curator.reflector:
            reflector.close(wait)
            self.folder.append("rewrites", reflector.take_outcomes(), strict=False)

    def _conclude(self) -> None:
        totals = self.curator.totals
        announce_result(self.options, totals, self.curator.teacher_reading(), self.folder.path)
        if totals["drawn"] and not totals["kept"] and not self.observes:
            raise NothingToLearnError(f"Every row was rejected, so the model has learned nothing. {explain(totals)}")
