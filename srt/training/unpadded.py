"""Our own forward pass for training: rows end to end, through the kernels that scoring uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from trl.trainer.utils import FusedCausalLMOutput

from srt.data.sample import IGNORED
from srt.kernels.head import TrainingHead
from srt.kernels.tree import Query, TokenTree
from srt.patching import replaced
from srt.scoring.student import Student
from srt.training.batches import MicroBatch
from srt.upstream import Batch


@contextmanager
def unpadded(student: Student, batch: MicroBatch) -> Iterator[None]:
    """Inside, the model answers this padding-free batch as TRL's fused head would, but from a token tree."""
    if not batch.labelled.any():
        yield
        return
    tree = TokenTree.build(_queries(batch.inputs), student.device)

    def forward(*_: object, **__: object) -> FusedCausalLMOutput:
        with student.autocast():
            predictions = student.predict(tree, TrainingHead.apply)
        device = predictions[0].device
        mask, order = batch.labelled.to(device), torch.from_numpy(np.concatenate(tree.answers)).to(device)
        log_probs, entropy, is_top1 = (
            each.new_zeros(mask.shape).masked_scatter(mask, each[order]) for each in predictions
        )
        return FusedCausalLMOutput(log_probs=log_probs, entropy=entropy, is_top1=is_top1, label_mask=mask)

    with student.packing(), replaced(student.language_model, forward=forward):
        yield


def _queries(inputs: Batch) -> list[Query]:
    ids, labels, queries = inputs["input_ids"][0].tolist(), inputs["labels"][0].numpy(), []
    starts = (inputs["position_ids"][0] == 0).nonzero()[:, 0].tolist()
    for start, stop in pairwise([*starts, len(ids)]):
        edges = np.flatnonzero(np.diff(labels[start + 1 : stop] != IGNORED, prepend=False, append=False)) + 1
        if len(edges):
            spans = zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)
            queries.append(Query(tuple(ids[start:stop]), tuple(spans)))
    return queries
