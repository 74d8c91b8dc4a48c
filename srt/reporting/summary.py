"""A run's result in sentences, for the console, the report and the model card alike."""

from collections.abc import Iterator, Mapping

from srt.options import REJECTIONS, Mode, Reason
from srt.reporting.census import Counts, Outcome
from srt.selection.overrides import OVERRIDE
from srt.selection.repeats import StockText

_LITTLE = 0.03  # about what the checks reject of a clean pool


def summary(mode: Mode, counts: Counts, teacher: Mapping[str, float]) -> Iterator[str]:
    kept_verb = "would have kept" if mode == Mode.OBSERVE else "kept"
    yield from findings(counts, kept_verb)
    rows = counts.outcomes.total()
    if counts.rewritten:
        yield f"{_number(counts.rewritten, 'row was', 'rows were')} trained on as rewritten by the teacher."
    if counts.candidates > rows:
        yield (
            f"Counting a row again for each epoch and rewrite, the run {kept_verb} {counts.candidates_kept:,} of "
            f"{counts.candidates:,} candidates."
        )
    faulty = counts.rows(*(reason for reason in Reason if reason.is_fault))
    if mode != Mode.OFF and not teacher and faulty <= _LITTLE * rows:
        yield "There was little to find in this data, so expect about the same model with curation_mode='off'."
    if teacher:
        yield (
            "The teacher was asked {asked:,} times and gave {answered:,} rewrites; {accepted:,} were accepted, and "
            "{errors:,} replies were unusable. That took {calls:,} calls and {tokens:,} tokens.".format(**teacher)
        )
    if teacher.get("unanswered"):
        requests = _number(teacher["unanswered"], "request was", "requests were")
        yield f"{requests} still queued or in flight when training ended."


def findings(counts: Counts, kept_verb: str) -> Iterator[str]:
    rows = counts.outcomes.total()
    kept = rows - counts.rows(*REJECTIONS)
    rejected = ", ".join(f"{counts.rows(reason):,} {reason}" for reason in REJECTIONS if counts.rows(reason))
    yield (
        f"{kept_verb.capitalize()} {kept:,} of {rows:,} distinct rows ({kept / max(1, rows):.0%}). "
        f"Rejected: {rejected or 'none'}."
    )
    faults = [(each, count) for each, count in (+counts.outcomes).most_common() if each.reason == Reason.MISALIGNED]
    if causes := [f"{count:,} {each.cause}" for each, count in faults if each.cause]:
        yield f"Faults that the checks found: {', '.join(causes)}."
    marked = [counts.outcomes[Outcome(reason, OVERRIDE)] for reason in (Reason.PROTECTED, Reason.VETOED)]
    if any(marked):
        yield "The marks in `overrides_file` kept {:,} of these rows and dropped {:,}.".format(*marked)
    if counts.repeats:
        remedy = "" if counts.rows(Reason.DUPLICATE) else " `drop_duplicates` would leave them out."
        yield f"{_number(counts.repeats, 'row repeats', 'rows repeat')} an earlier one, exactly or nearly.{remedy}"


def describe_stock_text(stock: StockText) -> str:
    verb = "have the same answer" if stock.is_whole_answer else "open their answer with"
    return f"Of {stock.of_rows:,} rows checked, {stock.rows:,} with different instructions {verb}: {stock.text!r}"


def _number(count: float, of_one: str, of_many: str) -> str:
    return f"{count:,} {of_one if count == 1 else of_many}"
