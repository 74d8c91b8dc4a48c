"""A first look at a data set, before any time is spent on it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from srt.data.encoding import Encoder
from srt.data.files import plain, preview, rows_at
from srt.data.forms import ACCEPTED_FORMS, Schema
from srt.data.rendering import MAX_ROW_CHARACTERS, Renderer
from srt.data.sample import OK, Row, Sample
from srt.options import ColumnOptions

_SURVEYED_ROWS = 1000
_REMEDIES = {
    "response_truncated": "Raise `max_length`.",
    "too_large": f"A row may have {MAX_ROW_CHARACTERS:,} characters at most.",
    "template_failed": "The chat template refuses these rows.",
    "formatting_failed": "`formatting_func` must take one row and return its text.",
    "not_text": "Only text can be scored. Remove the images and audio, or use SFTTrainer.",
}


def encoder_for(
    dataset: Any,
    tokenizer: Any,
    columns: ColumnOptions,
    *,
    text_field: str = "text",
    formatting_func: Callable[[Row], str] | None = None,
    chat_template: str | None = None,
    **settings: Any,
) -> Encoder:
    """Recognise the form of a data set. `settings` are the encoder's own."""
    rows = preview(dataset)
    if rows and "input_ids" in rows[0]:  # as in TRL, ids win over a formatting function
        formatting_func = None
    schema = Schema.detect(rows, columns, text_field, formatted=formatting_func is not None)
    return Encoder(Renderer(tokenizer, schema, chat_template, formatting_func), **settings)


def spread_positions(size: int, count: int) -> list[int]:
    """The same sample of a data set's positions every time."""
    return sorted(np.random.default_rng(0).choice(size, min(size, count), replace=False).tolist())


def sample_rows(dataset: Any, encoder: Encoder) -> list[Sample]:
    if not isinstance(dataset, Dataset):
        rows = preview(dataset)
        return encoder.encode(rows, range(len(rows)))
    positions = spread_positions(len(dataset), _SURVEYED_ROWS)
    return encoder.encode(rows_at(plain(dataset), positions), positions)


def check_usable(samples: Sequence[Sample]) -> None:
    causes = Counter(sample.status for sample in samples if sample.status != OK)
    if causes.total() * 2 > len(samples):
        cause = causes.most_common(1)[0][0]
        first = next(sample.index for sample in samples if sample.status == cause)
        fits = f" {_fitting_length(samples):,} would fit 99% of rows." if cause == "response_truncated" else ""
        raise ValueError(
            f"{causes.total()} of {len(samples)} rows checked can't be scored, mostly as `{cause}` (row {first}, for "
            f"one). {_REMEDIES.get(cause, ACCEPTED_FORMS)}{fits}"
        )


def describe_lengths(samples: Sequence[Sample], max_length: int | None) -> str:
    cut = np.mean([sample.truncated for sample in samples])
    return (
        f"max_length={max_length} cuts {cut:.1%} of {len(samples):,} rows checked; "
        f"{_fitting_length(samples):,} tokens would fit 99%."
    )


def _fitting_length(samples: Sequence[Sample]) -> int:
    return int(np.quantile([len(sample.ids) for sample in samples], 0.99, method="higher"))
