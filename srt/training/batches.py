"""Kept rows to this rank's micro-batches."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import pyarrow as pa
import torch
from datasets import Dataset
from datasets.table import InMemoryTable
from trl import pack_dataset

from srt.data.sample import IGNORED, Row, Sample
from srt.distributed import Ranks
from srt.patching import replaced
from srt.training.prepare import INDEX_COLUMN

_WEIGHTS = "srt_weights"


class MicroBatch(dict):
    """A collated batch, with a weight for each label where they differ."""

    weights: torch.Tensor | None = None
    is_skipped = False


class Batcher:
    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self.trainer, self.args, self.ranks = trainer, trainer.args, ranks
        self.collate = trainer._get_collator_with_removed_columns(trainer.data_collator, "training")

    def micro_batches(self, kept: Sequence[tuple[Sample, float]], count: int) -> tuple[list[MicroBatch], int]:
        """Exactly `count` of them, and the labelled tokens of all ranks. Skipped ones go first: the last syncs."""
        examples = [self._example(sample, weight) for sample, weight in kept]
        examples = self._packed(examples) if self.args.packing and examples else examples
        rounds = min(count, math.ceil(len(examples) / (self.args.train_batch_size * self.ranks.count)))
        shares = share_out(
            [len(each["input_ids"]) for each in examples], rounds * self.ranks.count, self.args.train_batch_size
        )
        is_weighted = any(weight != 1 for _, weight in kept)
        batches = []
        for share in shares[self.ranks.index :: self.ranks.count]:
            batches.append(self._collated([examples[place] for place in share] or examples[:1], is_weighted))
            if not share:  # other ranks wait for this one's gradients, so it goes through the motions
                batches[-1]["labels"] = torch.full_like(batches[-1]["labels"], IGNORED)

        tokens = weighted = 0.0
        for batch in batches:
            labelled = batch["labels"][:, 1:] != IGNORED
            tokens += float(labelled.sum())
            weighted += float((labelled if batch.weights is None else labelled * batch.weights[:, 1:]).sum())
        tokens, weighted = map(sum, zip(*self.ranks.gather((tokens, weighted)), strict=True))
        for batch in batches:
            if batch.weights is not None and weighted:  # the trainer divides by the plain count
                batch.weights = batch.weights * (tokens / weighted)
        skipped = MicroBatch(input_ids=torch.empty(0, 0, dtype=torch.long))
        skipped.is_skipped = True
        batches = batches if tokens else []
        return [skipped] * (count - len(batches)) + batches, int(tokens)

    def _example(self, sample: Sample, weight: float) -> Row:
        length = None if self.args.packing else self.args.max_length
        tokens = {"input_ids": list(sample.ids[:length]), "labels": list(sample.labels[:length])}
        example = tokens if self.args.packing else sample.example or sample.row | tokens
        return {key: value for key, value in example.items() if key != INDEX_COLUMN} | {
            _WEIGHTS: [weight] * len(example["input_ids"])
        }

    def _packed(self, examples: list[Row]) -> list[Row]:
        rows = Dataset(InMemoryTable(pa.Table.from_pylist(examples)), fingerprint="window")
        with replaced(import_module("datasets.utils.tqdm"), are_progress_bars_disabled=lambda: True):
            return pack_dataset(rows, self.args.max_length, self.args.packing_strategy).to_list()

    def _collated(self, examples: list[Row], is_weighted: bool) -> MicroBatch:
        batch = MicroBatch(self.collate([{key: row[key] for key in row if key != _WEIGHTS} for row in examples]))
        if "labels" not in batch:
            raise ValueError("The collator must return `labels`.")
        if is_weighted:
            rows, width = batch["labels"].shape
            weights = [example[_WEIGHTS] for example in examples]
            if rows != len(examples):  # the collator has put them end to end
                weights = [[weight for row in weights for weight in row]]
            # A row's last weight also covers its padding, on whichever side that is.
            batch.weights = torch.tensor([(row + row[-1:] * width)[:width] for row in weights])
        return batch


def share_out(lengths: Sequence[int], shares: int, capacity: int) -> list[list[int]]:
    """Deal rows into shares with about as many tokens each, and no more than `capacity` rows unless there must be."""
    dealt: list[list[int]] = [[] for _ in range(shares)]
    loads = [0] * shares
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        most = max(capacity, math.ceil(len(lengths) / shares))
        lightest = min((share for share in range(shares) if len(dealt[share]) < most), key=loads.__getitem__)
        dealt[lightest].append(place)
        loads[lightest] += lengths[place]
    return [sorted(share) for share in dealt]
