"""A first look at a data set, before any time is spent on it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from srt.console import say
from srt.data.columns import check_columns, column_uses, describe_columns, label_doubt
from srt.data.encoding import Encoder
from srt.data.forms import ACCEPTED_FORMS, Schema, columns_of
from srt.data.rendering import MAX_ROW_CHARACTERS, Renderer
from srt.data.sample import IGNORED, OK, Row, Sample, Status
from srt.data.tables import Rows, padded_columns, plain, preview, rows_at
from srt.options import ColumnOptions

_SURVEYED_ROWS = 1000
_SHOWN_CHARACTERS = 300  # of each trained or untrained part of a row
_ANOTHER_TEMPLATE = "Use a chat template that keeps it, such as with `chat_template_path`, or take it out of the rows."
_REMEDIES = {
    Status.EXCLUDED: "They are marked as not to be trained on.",
    Status.EMPTY_TURN: "Fill or remove the empty turns.",
    Status.RESPONSE_TRUNCATED: "Raise `max_length`.",
    Status.TOO_LARGE: f"A row may have {MAX_ROW_CHARACTERS:,} characters at most.",
    Status.TEMPLATE_FAILED: "The chat template refuses these rows.",
    Status.TEMPLATE_DROPS_TURN: "The chat template leaves out a turn.",
    Status.TEMPLATE_DROPS_TOOL_CALL: "The chat template leaves out tool calls.",
    Status.TEMPLATE_DROPS_REASONING: "The chat template leaves out reasoning.",
    Status.FORMATTING_FAILED: "`formatting_func` must take one row and return its text.",
    Status.NOT_TEXT: "Only text can be scored. Remove the images and audio, or use SFTTrainer.",
}


def encoder_for(
    dataset: Rows,
    tokenizer: PreTrainedTokenizerBase,
    columns: ColumnOptions,
    *,
    text_field: str = "text",
    formatting_func: Callable[[Row], str] | None = None,
    chat_template: str | None = None,
    max_length: int | None = None,
    completion_only_loss: bool | None = None,
    assistant_only_loss: bool = False,
    only_scores: bool = False,
) -> Encoder:
    """Recognise the form of a data set, and refuse one whose columns could be read in two ways."""
    _, rows = surveyed_rows(dataset)
    if rows and "input_ids" in rows[0]:  # as in TRL, ids win over a formatting function
        formatting_func = None
    schema = Schema.detect(rows, columns, text_field, formatting_func is not None, padded_columns(dataset))
    check_columns(schema, rows, columns)
    if doubt := label_doubt(schema, rows):
        if not only_scores:
            raise ValueError(doubt)
        say(f"{doubt} Here they are scored like any other.")
    schema = replace(schema, label=None) if only_scores else schema
    renderer = Renderer(tokenizer, schema, chat_template, formatting_func)
    return Encoder(renderer, max_length, completion_only_loss, assistant_only_loss)


def spread_positions(size: int, count: int) -> list[int]:
    """The same sample of a data set's positions every time."""
    return sorted(np.random.default_rng(0).choice(size, min(size, count), replace=False).tolist())


def surveyed_rows(dataset: Rows) -> tuple[Sequence[int], list[Row]]:
    if not isinstance(dataset, Dataset):
        rows = preview(dataset)
        return range(len(rows)), rows
    positions = spread_positions(len(dataset), _SURVEYED_ROWS)
    return positions, rows_at(plain(dataset), positions)


def sample_rows(dataset: Rows, encoder: Encoder) -> list[Sample]:
    positions, rows = surveyed_rows(dataset)
    return encoder.encode(rows, positions)


def check_usable(samples: Sequence[Sample]) -> None:
    """Rows that the user has marked to be left out are no sign of trouble, unless that is all of them."""
    meant = [sample for sample in samples if sample.status != Status.EXCLUDED] or samples
    if sum(sample.status != OK for sample in meant) * 2 > len(meant):
        raise ValueError(describe_faults(meant))


def describe_faults(samples: Sequence[Sample]) -> str:
    causes = Counter(sample.status for sample in samples if sample.status != OK)
    cause = causes.most_common(1)[0][0]
    first = next(sample for sample in samples if sample.status == cause)
    sentences = [
        f"{causes.total()} of {len(samples)} rows checked can't be scored, mostly as `{cause}` (row {first.index}, for "
        "one).",
        _REMEDIES.get(cause, ACCEPTED_FORMS),
        first.detail,
        _ANOTHER_TEMPLATE if cause.startswith("template_drops") else "",
        f"{_fitting_length(samples):,} would fit 99% of rows." if cause == Status.RESPONSE_TRUNCATED else "",
    ]
    return " ".join(filter(None, sentences))


def describe_reading(dataset: Rows, encoder: Encoder) -> str:
    renderer, columns = encoder.renderer, [each for each in columns_of(preview(dataset)) if not each.startswith("srt_")]
    if renderer.formatting_func and renderer.schema.text:
        return f"`formatting_func` makes the text from the columns {', '.join(f'`{each}`' for each in columns)}."
    return describe_columns(column_uses(renderer.schema, columns), columns)


def describe_row(sample: Sample, encoder: Encoder) -> str:
    """A row as it is trained, with the part that the loss covers in marks."""
    parts = []
    tokens = list(zip(sample.ids, sample.labels, strict=True))[: encoder.max_length]
    for is_trained, run in groupby(tokens, lambda token: token[1] != IGNORED):
        text = encoder.text([token for token, _ in run])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        text = "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
        parts.append(f"[[{text}]]" if is_trained else text)
    return f"Row {sample.index} as it is trained, with the loss on what is in [[double brackets]]:\n{''.join(parts)}"


def describe_lengths(samples: Sequence[Sample], max_length: int | None) -> str:
    cut = np.mean([sample.truncated for sample in samples])
    return (
        f"max_length={max_length} cuts {cut:.1%} of {len(samples):,} rows checked; "
        f"{_fitting_length(samples):,} tokens would fit 99%."
    )


def _fitting_length(samples: Sequence[Sample]) -> int:
    return int(np.quantile([len(sample.ids) for sample in samples], 0.99, method="higher"))
