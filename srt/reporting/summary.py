"""A run's result in sentences, for the console and the report alike."""

from collections import Counter
from collections.abc import Iterator, Mapping

from srt.options import REJECTIONS, Mode, Reason
from srt.selection.repeats import StockText

_LITTLE = 0.03  # about what the checks reject of a clean pool


def summary(mode: Mode, totals: Counter[str], teacher: Mapping[str, float]) -> Iterator[str]:
    """`totals` counts decisions by reason and by `cause/NAME`, and `drawn`, `kept`, distinct `rows` and `repeats`."""
    verb = "Would have kept" if mode == Mode.OBSERVE else "Kept"
    rejected = ", ".join(f"{totals[reason]:,} {reason}" for reason in REJECTIONS if totals[reason])
    rate = totals["kept"] / max(1, totals["drawn"])
    yield (
        f"{verb} {totals['kept']:,} of {totals['drawn']:,} candidates ({rate:.0%}), "
        f"from {totals['rows']:,} distinct rows. Rejected: {rejected or 'none'}."
    )
    causes = [f"{count:,} {name.removeprefix('cause/')}" for name, count in totals.most_common() if "cause/" in name]
    if causes:
        yield f"Faults that the checks found: {', '.join(causes)}."
    if totals["repeats"]:
        remedy = "" if totals[Reason.DUPLICATE] else " `drop_duplicates` would leave them out."
        yield f"{totals['repeats']:,} rows repeat an earlier one, exactly or nearly.{remedy}"
    faults = sum(totals[reason] for reason in REJECTIONS if reason.is_fault)
    if mode != Mode.OFF and not teacher and faults <= _LITTLE * totals["drawn"]:
        yield "There was little to find in this data, so expect about the same model with curation_mode='off'."
    if teacher:
        yield (
            "The teacher was asked {asked:,} times and gave {answered:,} rewrites; {accepted:,} were accepted, and "
            "{errors:,} replies were unusable. That took {calls:,} calls and {tokens:,} tokens.".format(**teacher)
        )
    if teacher.get("unanswered"):
        yield f"{teacher['unanswered']:,} requests were still queued or in flight when training ended."


def describe_stock_text(stock: StockText) -> str:
    verb = "have the same answer" if stock.is_whole_answer else "open their answer with"
    return f"Of {stock.of_rows:,} rows checked, {stock.rows:,} with different instructions {verb}: {stock.text!r}"
