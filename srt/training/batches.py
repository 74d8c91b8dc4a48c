"""Kept rows to this rank's micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from datasets.table import InMemoryTable
from trl import SFTConfig, pack_dataset

from srt.data.encoding import SPANS_COLUMN
from srt.data.sample import IGNORED, Row, Sample
from srt.distributed import Ranks
from srt.training.prepare import INDEX_COLUMN
from srt.upstream import Batch

_OWNERS = "srt_owners"


@dataclass(frozen=True)
class MicroBatch:
    inputs: Batch
    owners: torch.Tensor  # for each token, the place of its row among the step's

    @property
    def labelled(self) -> torch.Tensor:
        """For each token but the first, whether it is predicted."""
        return self.inputs["labels"][:, 1:] != IGNORED


@dataclass(frozen=True)
class Batcher:
    args: SFTConfig
    collate: Callable[[list[Row]], Batch]
    ranks: Ranks
    pads: bool  # whether the collator fills each row to the length of the longest

    def micro_batches(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        """As many on every rank, and none larger than the trainer's own."""
        examples = [self._example(sample, place) for place, sample in enumerate(samples)]
        examples = self._packed(examples) if self.args.packing and examples else examples
        capacity = self.args.train_batch_size
        rounds = math.ceil(len(examples) / (capacity * self.ranks.count))
        lengths, count = [len(each["input_ids"]) for each in examples], rounds * self.ranks.count
        shares = group_by_length(lengths, count) if self.pads else share_out(lengths, count, capacity)
        batches = []
        for share in shares[self.ranks.index :: self.ranks.count]:
            batches.append(self._collated([examples[place] for place in share] or examples[:1]))
            if not share:  # other ranks wait for this one's gradients, so it goes through the motions
                batches[-1].inputs["labels"] = torch.full_like(batches[-1].inputs["labels"], IGNORED)
        return batches

    def _example(self, sample: Sample, place: int) -> Row:
        length = None if self.args.packing else self.args.max_length
        tokens = {"input_ids": list(sample.ids[:length]), "labels": list(sample.labels[:length])}
        example = tokens if self.args.packing else sample.example or sample.row | tokens
        own = {key: value for key, value in example.items() if key not in (INDEX_COLUMN, SPANS_COLUMN)}
        return own | {_OWNERS: [place] * len(example["input_ids"])}

    def _packed(self, examples: list[Row]) -> list[Row]:
        rows, shows_progress = (
            Dataset(InMemoryTable(pa.Table.from_pylist(examples)), fingerprint="window"),
            not are_progress_bars_disabled(),
        )
        disable_progress_bars()
        try:
            return pack_dataset(rows, cast(int, self.args.max_length), self.args.packing_strategy).to_list()
        finally:
            if shows_progress:
                enable_progress_bars()

    def _collated(self, examples: list[Row]) -> MicroBatch:
        inputs = dict(self.collate([{key: row[key] for key in row if key != _OWNERS} for row in examples]))
        if "labels" not in inputs:
            raise ValueError("The collator must return `labels`.")
        rows, width = inputs["labels"].shape
        owners = [example[_OWNERS] for example in examples]
        if rows != len(examples):  # the collator has put them end to end
            owners = [[owner for row in owners for owner in row]] * rows
        # A row's last owner also covers its padding, on whichever side that is.
        return MicroBatch(inputs, torch.tensor([(row + row[-1:] * width)[:width] for row in owners]))


def group_by_length(lengths: Sequence[int], groups: int) -> list[list[int]]:
    """Cut rows into groups of like length, which need the least padding. The longest come first."""
    order = np.argsort(np.negative(lengths), kind="stable")
    return [sorted(group.tolist()) for group in np.array_split(order, groups)] if groups else []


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
