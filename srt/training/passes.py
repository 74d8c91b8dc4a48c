"""One step's forward and backward passes, in which each row has a weight and may still lose it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import FusedCausalLMOutput

from srt import upstream
from srt.curation.curator import Lesson
from srt.data.sample import IGNORED, Sample
from srt.distributed import Ranks
from srt.models import causal_lm
from srt.scoring.student import Student
from srt.selection.decision import Decision
from srt.training.batches import Batcher, MicroBatch
from srt.training.refusals import is_stock
from srt.training.unpadded import unpadded
from srt.upstream import Batch, BuiltTrainer


@dataclass(frozen=True)
class Leeway:
    """What a script's own choices leave us free to do in the training pass."""

    may_read: bool  # its token losses are the student's own, and its gradients can be rescaled afterwards
    may_replace: bool  # nothing could tell if we ran it ourselves

    @classmethod
    def of(cls, trainer: BuiltTrainer, student: Student) -> Self:
        args = trainer.args
        is_plain = (
            type(trainer.data_collator) is DataCollatorForLanguageModeling
            and all(
                is_stock(trainer, method) for method in ("compute_loss", "training_step", upstream.INPUT_PREPARATION)
            )
            and not (trainer.compute_loss_func or trainer.label_smoother or trainer.aux_loss_enabled)
            and not (args.neftune_noise_alpha or args.torch_compile or args.activation_offloading or student.sharded)
        )
        splits_rows = args.packing and args.packing_strategy != "bfd"
        return cls(
            may_read=is_plain and not (splits_rows or trainer.is_deepspeed_enabled),
            # On a GPU, the user's own attention kernel is likely to be faster.
            may_replace=is_plain and student.device.type == "cpu" and student.packs,
        )


class TrainingPass:
    """The trainer runs a fixed number of micro-batches a step. Spare ones are empty, and the first takes any extra."""

    def __init__(
        self, trainer: BuiltTrainer, student: Student, leeway: Leeway, lesson: Lesson, count: int, ranks: Ranks
    ) -> None:
        self.trainer, self.student, self.lesson, self.ranks = trainer, student, lesson, ranks
        self.reviewed: dict[int, Decision] = {}
        self.loss = torch.zeros((), device=trainer.args.device)
        samples = [each.sample for each in lesson.kept]
        self._reviews = bool(lesson.review and leeway.may_read)
        self._is_ours = leeway.may_replace and all(map(_predicts_own_ids, samples))
        collator = trainer.data_collator
        if self._is_ours and isinstance(collator, DataCollatorForLanguageModeling):
            collator = replace(collator, padding_free=True, pad_to_multiple_of=None)
        collate, pads = upstream.without_unused_columns(trainer, collator), not getattr(collator, "padding_free", False)
        parts = Batcher(trainer.args, collate, ranks, pads).micro_batches(samples)

        self._tokens_by_row = sum(ranks.gather(_count_by_row(parts, len(samples))), np.zeros(len(samples)))
        self._weights = np.array([each.weight for each in lesson.kept])
        self.is_empty = not self._weighted_tokens()
        if not self.is_empty:  # the trainer divides by the plain count
            self._weights *= self._tokens_by_row.sum() / self._weighted_tokens()
        self._slots = _in_slots([] if self.is_empty else parts, count)
        nothing = {"input_ids": torch.empty(0, 0, dtype=torch.long)}
        self.batches = [slot[-1].inputs if slot else nothing for slot in self._slots]
        self._share_of_loss_kept = 1.0

    @property
    def is_finished(self) -> bool:
        return not self._slots

    def token_count(self, device: torch.device) -> torch.Tensor | None:
        trainer = self.trainer
        if not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
            return None
        # Without `average_tokens_across_devices`, nothing makes up for the averaging of gradients over ranks.
        ranks = 1 if trainer.args.average_tokens_across_devices else self.ranks.count
        return torch.tensor(self._tokens_by_row.sum() / ranks, dtype=torch.float32, device=device)

    def train_on(self, inputs: Batch, training_step: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        """Run the next micro-batch. The last returns the whole step's loss."""
        slot, accelerator = self._slots.pop(0), self.trainer.accelerator
        syncs = accelerator.sync_gradients
        for part in slot:
            accelerator.sync_gradients = syncs and part is slot[-1]  # DeepSpeed steps whenever it is set
            self._share_of_loss_kept = 1.0
            with unpadded(self.student, part) if self._is_ours else nullcontext(), self._weighing(part):
                loss = training_step(dict(inputs if part is slot[-1] else part.inputs))
            self.loss = self.loss + loss * self._share_of_loss_kept
        if not self.is_finished:
            return torch.zeros_like(self.loss)
        if self._reviews:
            self._settle()
        return self.loss

    def _weighted_tokens(self) -> float:
        return float(self._weights @ self._tokens_by_row)

    @contextmanager
    def _weighing(self, batch: MicroBatch) -> Iterator[None]:
        """Scale gradients where they enter the model. That serves any loss, and the logged loss stays comparable."""
        model, scaled = self.trainer.model, []

        def scale(output: torch.Tensor, factors: torch.Tensor) -> None:
            if output.requires_grad and output.shape[:2] == factors.shape[:2]:
                scaled.append(output.register_hook(lambda gradient: gradient * factors.to(gradient)))

        def weights() -> torch.Tensor:  # a position predicts the next label
            return torch.from_numpy(self._weights)[batch.owners].roll(-1, dims=1)

        def on_output(_: object, __: object, output: object) -> None:
            if isinstance(output, FusedCausalLMOutput) and output.log_probs is not None and torch.is_grad_enabled():
                if self._reviews:
                    self._review(batch, torch.stack([-output.log_probs, cast(torch.Tensor, output.entropy)]).detach())
                scale(output.log_probs, weights()[:, :-1])

        def on_logits(_: object, __: object, logits: object) -> None:
            if isinstance(logits, torch.Tensor):
                scale(logits, weights()[..., None])

        if not self._reviews and (self._weights == 1).all():
            yield
            return
        with (
            model.register_forward_hook(on_output),
            causal_lm(model).get_output_embeddings().register_forward_hook(on_logits),
        ):
            yield
        if not scaled:
            raise ValueError(
                "The rows' weights couldn't be applied: the loss uses no output that has the shape of `labels`. "
                "Keep that shape in your collator and `compute_loss`, or use curation_mode='filter'."
            )

    def _review(self, batch: MicroBatch, losses_and_entropies: torch.Tensor) -> None:
        """Between forward and backward: give each row's token losses to the checks."""
        assert self.lesson.review is not None
        predictions = losses_and_entropies.float().cpu().masked_fill(~batch.labelled, torch.nan).numpy()
        owners = batch.owners.numpy()
        kept = self.lesson.kept
        places = [
            place for place in np.unique(owners[:, 1:][batch.labelled]).tolist() if not kept[place].candidate.is_whole
        ]
        by_row = []
        for place in places:
            row, start = np.argwhere(owners == place)[0]
            own = predictions[:, row, start : start + len(kept[place].sample.ids) - 1]
            own = own[:, owners[row, start + 1 : start + 1 + own.shape[1]] == place]
            by_row.append(np.pad(own, ((0, 0), (1, 0)), constant_values=np.nan))
        self.reviewed |= zip(places, self.lesson.review([kept[place] for place in places], by_row), strict=True)
        rejected = [place for place in places if not self.reviewed[place].is_kept]
        if rejected:
            self._weights[rejected] = 0
            losses = np.nan_to_num(predictions[0])
            self._share_of_loss_kept = float(losses[~np.isin(owners[:, 1:], rejected)].sum() / (losses.sum() or 1))

    def _settle(self) -> None:
        """Make the gradient that of the rows that are left, on every rank."""
        for reviewed in self.ranks.gather(self.reviewed):
            self.reviewed |= reviewed
        rejected = [place for place, decision in self.reviewed.items() if not decision.is_kept]
        if not rejected:
            return
        self._weights[rejected] = 0
        self.is_empty = not self._weighted_tokens()
        if self.is_empty:
            return
        for parameter in self.trainer.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(self._tokens_by_row.sum() / self._weighted_tokens())
        self.loss = self.loss * (self._tokens_by_row.sum() / self._tokens_by_row[self._weights > 0].sum())


def _in_slots(batches: list[MicroBatch], count: int) -> list[list[MicroBatch]]:
    """The last slot is never the spare one, since it is there that the ranks add up their gradients."""
    first = max(1, len(batches) - count + 1)
    return [[] for _ in range(count - len(batches))] + (
        [batches[:first], *([each] for each in batches[first:])] if batches else []
    )


def _count_by_row(batches: Sequence[MicroBatch], rows: int) -> np.ndarray:
    """The labelled tokens of each of the step's rows."""
    owners = [batch.owners[:, 1:][batch.labelled].numpy() for batch in batches]
    return np.bincount(np.concatenate([np.zeros(0, int), *owners]), minlength=rows)


def _predicts_own_ids(sample: Sample) -> bool:
    return all(label in (token, IGNORED) for token, label in zip(sample.ids, sample.labels, strict=True))
