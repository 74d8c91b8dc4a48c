"""How well models predict the same text."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from datasets import Dataset

from srt.data.files import preview
from srt.data.forms import Schema, find_column
from srt.data.sample import OK
from srt.models import load_tokenizer
from srt.options import ColumnOptions
from srt.scoring.dataset import in_chunks, load_scorer
from srt.scoring.scores import bits_per_byte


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
    def bits_per_byte(self) -> float:
        return bits_per_byte(self.nats, self.size)


def compare(
    models: Sequence[str], data: Dataset, columns: ColumnOptions, dtype: str, max_length: int | None
) -> tuple[list[tuple[str, Fit]], int]:
    """Each model's fit, best first, and the number of rows behind it: those that every model reads whole."""
    for name in models:  # a wrong name fails before the first model is waited for
        load_tokenizer(name)
    by_row = {name: dict(_row_fits(name, data, columns, dtype, max_length)) for name in models}
    shared = set.intersection(*map(set, by_row.values()))
    if not shared:
        raise ValueError("No row has an answer that fits in every model's context and in --max_length.")
    totals = [
        (name, Fit(*map(sum, zip(*(fits[index] for index in shared), strict=True)))) for name, fits in by_row.items()
    ]
    return sorted(totals, key=lambda total: total[1].bits_per_byte), len(shared)


def _row_fits(
    name: str, data: Dataset, columns: ColumnOptions, dtype: str, max_length: int | None
) -> Iterator[tuple[int, Fit]]:
    if text := _bare_text_column(data, columns):
        # With the start token as its prompt, a whole text is scored like any answer.
        tokenizer = load_tokenizer(name)
        start = tokenizer.bos_token or tokenizer.eos_token
        data = Dataset.from_dict({"prompt": [start] * len(data), "completion": list(data[text])})
    scorer = load_scorer(name, data, columns, dtype=dtype, max_length=max_length)
    for chunk in in_chunks(data, scorer.encoder, name):
        whole = [sample for sample in chunk if sample.status == OK and not sample.truncated]
        queries = [scorer.forward(sample) for sample in whole]
        losses = scorer.student.losses(queries)
        for sample, query in zip(whole, queries, strict=True):
            if math.isfinite(nats := float(losses[query].sum())):
                yield sample.index, Fit(nats, len(losses[query]), sample.response_bytes)


def _bare_text_column(data: Any, columns: ColumnOptions) -> str | None:
    try:
        Schema.detect(preview(data), columns)
    except ValueError:
        return find_column(data.column_names, "text")
    return None
