"""Telling the user how their columns are read, and stopping where that would be a guess."""

from collections.abc import Sequence

from srt.data.forms import (
    INSTRUCTION_NAMES,
    RESPONSE_NAMES,
    Completion,
    Pair,
    Schema,
    UnknownFormError,
    adds_words,
    columns_of,
    find_column,
    find_columns,
)
from srt.data.sample import Row
from srt.data.values import as_text, is_empty
from srt.options import ColumnOptions


def check_columns(schema: Schema, rows: Sequence[Row], options: ColumnOptions) -> None:
    if media := [column for column in schema.media if not all(is_empty(row.get(column)) for row in rows)]:
        raise ValueError(f"Only text can be scored. Remove the column `{media[0]}`, or use SFTTrainer.")
    form = schema.form
    if not isinstance(form, Pair) or isinstance(form, Completion) or schema.text or "input_ids" in columns_of(rows):
        return
    if not options.instruction_column and not options.input_column:
        for rival in _rivals(form, INSTRUCTION_NAMES, rows):
            if adds_words(rows, rival, form.instruction):
                raise _ambiguous(form.instruction, rival, "`instruction_column`, and `input_column` to use both")
    if not options.response_column:
        for rival in _rivals(form, RESPONSE_NAMES, rows):
            if any(
                as_text(row.get(rival)).strip() not in ("", as_text(row.get(form.response)).strip()) for row in rows
            ):
                raise _ambiguous(form.response, rival, "`response_column`")
        if sum(_is_list_of_texts(row.get(form.response)) for row in rows) * 2 > len(rows):
            raise ValueError(
                f"The column `{form.response}` holds lists of texts, which is ambiguous: they may be ranked answers, "
                "or one answer in JSON. Keep only the answer to train on, or set "
                f"`response_column` to {form.response!r} to train on each list as JSON."
            )


def label_doubt(schema: Schema, rows: Sequence[Row]) -> str | None:
    if not any(map(schema.is_labelled_false, rows)):
        return None
    return (
        f"The column `{schema.label}` is false in some rows, which is how preference data marks bad answers. "
        "To leave those rows out, rename it to `weight` or filter them. To train on every row, remove the column."
    )


def describe_data(rows: Sequence[Row], options: ColumnOptions, reads_answers: bool) -> str | None:
    """Which columns a command reads, if it can find any."""
    columns = columns_of(rows)
    try:
        schema = Schema.detect(rows if reads_answers else [row | {"output": None} for row in rows], options)
    except UnknownFormError:
        bare = find_column(columns, "text" if reads_answers else "turns")
        return describe_columns({bare: "whole"}, columns) if bare else None
    if reads_answers or schema.form is None:
        return describe_columns(column_uses(schema, columns), columns)
    return describe_columns({column: use for column, use in schema.form.uses.items() if use != "answer"}, columns)


def describe_columns(uses: dict[str | None, str], columns: Sequence[str]) -> str:
    read = ", ".join(f"`{column}` ({use})" for column, use in uses.items() if column in columns)
    left = ", ".join(f"`{column}`" for column in columns if column not in uses)
    return f"Reading the columns {read}. " + (f"Leaving {left} unused." if left else "None is left unused.")


def column_uses(schema: Schema, columns: Sequence[str]) -> dict[str | None, str]:
    """What each column that is read is read as."""
    uses = schema.form.uses if schema.form else {}
    if "input_ids" in columns:
        uses |= dict.fromkeys(("input_ids", "labels", "completion_mask", "assistant_masks"), "tokens")
    elif schema.text:
        uses |= {schema.text: "the text to train on"}
    marks = dict.fromkeys(schema.weights, "0 leaves a row out, and other values count as 1")
    return uses | {schema.tools: "tools", "chat_template_kwargs": "for the template"} | marks


def _rivals(form: Pair, names: Sequence[str], rows: Sequence[Row]) -> tuple[str, ...]:
    """The unused columns that have a name for the same thing. Beside a full name, `A` is one of several choices."""
    unused = [column for column in columns_of(rows) if column not in form.uses]
    return find_columns(unused, *(name for name in names if len(name) > 1))


def _ambiguous(chosen: str, rival: str, options: str) -> ValueError:
    return ValueError(f"The columns `{chosen}` and `{rival}` are ambiguous: either could be meant. Set {options}.")


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)
