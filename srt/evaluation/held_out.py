"""Keeping evaluation rows apart from training rows, even where an instruction is repeated."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from datasets import Dataset

from srt.data.forms import Chat, Pair, detect_form
from srt.data.sample import Row, UnusableRow, text_of
from srt.data.tables import preview
from srt.digest import digest
from srt.options import ColumnOptions


def hold_out(data: Dataset, size: float, columns: ColumnOptions) -> tuple[Dataset, Dataset]:
    """The rows to train on, and about `size` others: a share, or from 1 a count.

    The choice depends on the instructions alone, so runs with other seeds and settings get the same rows.
    """
    wanted = int(size) if size >= 1 else max(1, round(size * len(data)))
    form = detect_form(preview(data), columns)
    repeats = defaultdict(list)
    for position, row in enumerate(data):
        repeats[_question(row, form)].append(position)
    held: set[int] = set()
    for _, positions in sorted(repeats.items()):
        # One much-repeated instruction must not become the whole evaluation.
        if len(held) < wanted and len(positions) <= max(2, wanted // 2):
            held.update(positions)
    if not 0 < len(held) < len(data):
        raise ValueError(
            f"{wanted:,} rows can't be held out of {len(data):,} that have {len(repeats):,} different instructions. "
            "Change --eval_size, or pass --eval_file."
        )
    return data.select([each for each in range(len(data)) if each not in held]), data.select(sorted(held))


def count_seen(data: Dataset, drawn: Iterable[Row], columns: ColumnOptions) -> int:
    """How many rows of `data` have an instruction that a run drew."""
    form = detect_form(preview(data), columns)
    seen = {_question(row, form) for row in drawn}
    return sum(_question(row, form) in seen for row in data)


def _question(row: Row, form: Pair | Chat | None) -> str:
    with suppress(UnusableRow):
        if form and (words := text_of(form.messages(row), "user").casefold().split()):
            return digest([" ".join(words)])
    return digest([row])
