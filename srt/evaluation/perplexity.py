"""How well models predict the same text."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from datasets import Dataset

from srt.data.forms import Schema, find_column
from srt.data.sample import OK
from srt.data.tables import preview
from srt.evaluation.bootstrap import Difference, paired_difference
from srt.models import load_model, load_tokenizer
from srt.options import ColumnOptions
from srt.scoring.dataset import in_chunks, load_scorer


class Fit(NamedTuple):
    nats: float
    tokens: int
    size: int  # in bytes

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss)

    @property
    def bits(self) -> float:
        return self.nats / math.log(2)

    @property
    def bits_per_byte(self) -> float:
        return self.bits / self.size


class Ranking(NamedTuple):
    fits: list[tuple[str, Fit]]  # the fewest bits per byte first
    rows: int
    behind_first: dict[str, Difference]  # each other model's bits per byte, less the first's


def compare(
    models: Sequence[str],
    data: Dataset,
    columns: ColumnOptions,
    dtype: str,
    max_length: int | None,
    load_in_4bit: bool = False,
) -> Ranking:
    by_row = shared_fits(models, data, columns, dtype, max_length, load_in_4bit)
    totals = {name: Fit(*map(sum, zip(*fits.values(), strict=True))) for name, fits in by_row.items()}
    first, *others = order = sorted(totals, key=lambda name: totals[name].bits_per_byte)
    bits = {name: [fit.bits for fit in fits.values()] for name, fits in by_row.items()}
    sizes = [fit.size for fit in by_row[first].values()]
    gaps = {name: paired_difference(bits[name], bits[first], sizes) for name in others}
    return Ranking([(name, totals[name]) for name in order], len(sizes), gaps)


def shared_fits(
    models: Sequence[str], data: Dataset, columns: ColumnOptions, dtype: str, max_length: int | None, load_in_4bit: bool
) -> dict[str, dict[int, Fit]]:
    """Each model's fit to each of the rows that every model reads whole."""
    for name in models:  # a wrong name fails before the first model is waited for
        load_tokenizer(name)
    by_row = {name: dict(_row_fits(name, data, columns, dtype, max_length, load_in_4bit)) for name in models}
    shared = sorted(set.intersection(*map(set, by_row.values())))
    if not shared:
        raise ValueError("No row has an answer that fits in every model's context and in --max_length.")
    return {name: {index: fits[index] for index in shared} for name, fits in by_row.items()}


def _row_fits(
    name: str, data: Dataset, columns: ColumnOptions, dtype: str, max_length: int | None, load_in_4bit: bool
) -> Iterator[tuple[int, Fit]]:
    tokenizer = load_tokenizer(name)
    if text := _bare_text_column(data, columns):
        # With the start token as its prompt, a whole text is scored like any answer.
        start = tokenizer.bos_token or tokenizer.eos_token
        data = Dataset.from_dict({"prompt": [start] * len(data), "completion": list(data[text])})
    model = load_model(name, dtype, load_in_4bit=True) if load_in_4bit else name
    scorer = load_scorer(model, data, columns, tokenizer, dtype=dtype, max_length=max_length)
    for chunk in in_chunks(data, scorer.encoder, name):
        whole = [sample for sample in chunk if sample.status == OK and not sample.truncated]
        queries = [scorer.forward(sample) for sample in whole]
        losses = scorer.student.losses(queries)
        for sample, query in zip(whole, queries, strict=True):
            if math.isfinite(nats := float(losses[query].sum())):
                yield sample.index, Fit(nats, len(losses[query]), sample.response_bytes)


def _bare_text_column(data: Dataset, columns: ColumnOptions) -> str | None:
    try:
        Schema.detect(preview(data), columns)
    except ValueError:
        return find_column(data.column_names, "text")
    return None
