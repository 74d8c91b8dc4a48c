"""Which rows each step draws. A window depends only on the step's number, so a resume needs no saved position."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from transformers.trainer_pt_utils import BatchRebalanceSampler

from srt.curation.window import Window
from srt.data.sample import Sample
from srt.options import CurationOptions, Mode
from srt.training.pool import Pool
from srt.upstream import BuiltTrainer, train_sampler

_ROUNDING = 1e-6


class Windows:
    """Windows cut a running total of rows, or of tokens under packing, so that remainders carry over."""

    def __init__(self, trainer: BuiltTrainer, pool: Pool, options: CurationOptions) -> None:
        self.trainer, self.pool, self.args, self.share = trainer, pool, trainer.args, options.share_kept
        self.seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self.batch = trainer.get_total_train_batch_size(self.args)
        self.size = float(self.batch) if options.curation_mode == Mode.OBSERVE else self.batch / self.share
        self.steps_per_epoch = self.plain_steps_per_epoch = self.args.max_steps
        self._tokens: np.ndarray | None = None
        if pool.is_stream:
            self.size *= (self.args.packing and self.args.max_length) or 1
            return
        rounded = math.floor if self.args.dataloader_drop_last else math.ceil
        rows = self.epoch_cost = len(trainer.train_dataset)
        self.steps_per_epoch = max(1, rounded(round(rows / self.size, 6)))
        self.plain_steps_per_epoch = max(1, rounded(rows / self.batch))
        if self.args.packing:
            self._tokens = self._cost(pool.token_counts())
            self.epoch_cost = int(self._tokens.sum())
            self.size *= self.epoch_cost / rows

    def placeholder_loader(self) -> DataLoader:
        """It tells the trainer how long an epoch is. Nothing is read from it."""
        rows_at_once = self.batch // self.args.gradient_accumulation_steps
        rows = cast(Dataset, range(self.steps_per_epoch * self.batch))
        return DataLoader(rows, batch_size=rows_at_once, generator=torch.Generator())

    def after(self, step: int) -> Iterator[Window]:
        return self._from_stream(step) if self.pool.is_stream else self._from_table(step)

    def _cost(self, tokens: np.ndarray) -> np.ndarray:
        return np.minimum(tokens, self.args.max_length or tokens) if self.args.packing_strategy == "bfd" else tokens

    def _window(self, step: int, epoch: int, samples: list[Sample], before: float, after: float) -> Window:
        places = math.ceil(self.share * after - _ROUNDING) - math.ceil(self.share * before - _ROUNDING)
        if self.args.packing and self.args.packing_strategy == "bfd":
            limit = self.args.max_length
            samples = [replace(sample, ids=sample.ids[:limit], labels=sample.labels[:limit]) for sample in samples]
        return Window(step, epoch, samples, places, self.trainer.state.max_steps, self.steps_per_epoch)

    def _from_table(self, done: int) -> Iterator[Window]:
        for epoch in count(done // self.steps_per_epoch):
            order = self._order(epoch)
            limits = np.arange(self.steps_per_epoch + 1) * self.size + _ROUNDING
            totals = None if self._tokens is None else np.concatenate([[0], self._tokens[order].cumsum()])
            cuts = (
                np.minimum(limits.astype(int), len(order))
                if totals is None
                else totals.searchsorted(limits, "right") - 1
            )
            drawn = cuts if totals is None else totals[cuts]
            for number in range(max(0, done - epoch * self.steps_per_epoch), self.steps_per_epoch):
                samples = self.pool.at(order[cuts[number] : cuts[number + 1]])
                step = epoch * self.steps_per_epoch + number + 1
                window = self._window(step, epoch, samples, float(drawn[number]), float(drawn[number + 1]))
                yield replace(window, dropped=tuple(self.pool.dropped())) if number == 0 else window

    def _from_stream(self, done: int) -> Iterator[Window]:
        step = 0
        for epoch in count():
            samples: list[Sample] = []
            before = total = number = 0
            for sample in self.pool.stream():
                cost = int(self._cost(np.array(len(sample.ids)))) if self.args.packing else 1
                if samples and total + cost > (number + 1) * self.size + _ROUNDING:
                    step, number = step + 1, number + 1
                    if step > done:
                        yield self._window(step, epoch, samples, before, total)
                    samples, before = [], total
                samples.append(sample)
                total += cost
            if not samples:
                raise ValueError("The stream has no rows left, and can't be read again. Lower `max_steps`.")
            step += 1
            if step > done:
                yield self._window(step, epoch, samples, before, total)

    def _order(self, epoch: int) -> np.ndarray:
        """The order that the trainer's own loader would use, made without touching the global random state."""
        size = len(self.pool.indices)
        if self.args.train_sampling_strategy == "sequential" and self.args.packing:
            return np.arange(size)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + epoch)
            sampler = None if self.args.packing else train_sampler(self.trainer)
            if sampler is None or type(sampler) in (RandomSampler, BatchRebalanceSampler):
                return torch.randperm(size, dtype=torch.int32).numpy()
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            return np.fromiter(sampler, np.int32)
