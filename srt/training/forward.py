"""Two changes to the training pass: rows without padding, and a weight for each row's gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from trl import SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import FusedCausalLMOutput

from srt.data.sample import IGNORED
from srt.kernels.head import TrainingHead
from srt.kernels.tree import Query, TokenTree
from srt.models import causal_lm
from srt.patching import replaced
from srt.scoring.student import Student


def is_stock(trainer: Any, method: str) -> bool:
    return getattr(type(trainer), method) is getattr(SFTTrainer, method) and method not in vars(trainer)


def allows_unpadded(trainer: Any) -> bool:
    """Whether nothing in the script could tell how a batch is laid out inside the model."""
    args = trainer.args
    return (
        type(trainer.data_collator) is DataCollatorForLanguageModeling
        and all(is_stock(trainer, method) for method in ("compute_loss", "training_step", "_prepare_inputs"))
        and not (trainer.compute_loss_func or trainer.label_smoother or trainer.aux_loss_enabled)
        and not (args.neftune_noise_alpha or args.torch_compile or args.activation_offloading)
    )


def keep_head_gathered(model: Any) -> None:
    """TRL reads the head's weight without calling it. After a scoring pass, ZeRO-3 no longer notices that by itself."""
    for parameter in causal_lm(model).get_output_embeddings().parameters():
        if hasattr(parameter, "ds_id"):
            from deepspeed import zero

            zero.register_external_parameter(model, parameter)


@contextmanager
def unpadded(student: Student, batch: dict[str, Any]) -> Iterator[None]:
    """Inside, the model answers this batch as TRL's fused head would, but from a token tree."""
    labelled = batch["labels"][:, 1:] != IGNORED
    if (
        student.sharded
        or not student.packs
        or not labelled.any()
        or (batch["labels"] != batch["input_ids"])[:, 1:][labelled].any()
    ):
        yield
        return
    tree = TokenTree.build(_queries(batch), student.device)

    def forward(*_: Any, **__: Any) -> FusedCausalLMOutput:
        with student.autocast():
            predictions = student.predict(tree, TrainingHead.apply)
        device = predictions[0].device
        mask, order = labelled.to(device), torch.from_numpy(np.concatenate(tree.answers)).to(device)
        log_probs, entropy, is_top1 = (
            each.new_zeros(mask.shape).masked_scatter(mask, each[order]) for each in predictions
        )
        return FusedCausalLMOutput(log_probs=log_probs, entropy=entropy, is_top1=is_top1, label_mask=mask)

    with student.packing(), replaced(student.language_model, forward=forward):
        yield


def _queries(batch: dict[str, Any]) -> list[Query]:
    queries = []
    for row, (ids, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].numpy(), strict=True)):
        starts = [0] if "attention_mask" in batch else (batch["position_ids"][row] == 0).nonzero()[:, 0].tolist()
        for start, stop in pairwise([*starts, len(ids)]):
            edges = np.flatnonzero(np.diff(labels[start + 1 : stop] != IGNORED, prepend=False, append=False)) + 1
            if len(edges):
                queries.append(
                    Query(tuple(ids[start:stop]), tuple(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)))
                )
    return queries


@contextmanager
def weighted(model: Any, weights: torch.Tensor) -> Iterator[None]:
    """Scale gradients where they enter the model. That serves any loss, and the logged loss stays comparable."""
    by_position = weights.roll(-1, dims=1)  # a position predicts the next label

    def scale(output: Any, factors: torch.Tensor) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad and output.shape[:2] == factors.shape[:2]:
            output.register_hook(lambda gradient: gradient * factors.to(gradient))

    head = causal_lm(model).get_output_embeddings()
    with (
        model.register_forward_hook(
            lambda _, __, output: scale(getattr(output, "log_probs", None), by_position[:, :-1])
        ),
        head.register_forward_hook(lambda _, __, logits: scale(logits, by_position[..., None])),
    ):
        yield
