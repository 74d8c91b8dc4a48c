"""What the report says."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.json

from srt.data.files import preview, rows_at, whole_dataset
from srt.data.forms import as_text, detect_form
from srt.data.sample import OK, Row, UnusableRow, text_of
from srt.options import ColumnOptions, Mode, Reason
from srt.reporting import plots
from srt.reporting.display import shortened
from srt.reporting.folder import RunFolder
from srt.reporting.summary import describe_stock_text, summary
from srt.selection.checks import CHECKS
from srt.selection.repeats import StockText

_MOST_ROWS, _MOST_REWRITES = 1500, 300  # these keep a page under 10 MB
_REASONS = {
    "misaligned": "an answer failed a check",
    "outranked": "sound rows that lost their place to others",
    "too_easy": "IFD below min_ifd",
    "too_hard": "IFD above max_ifd",
    "infeasible": "r-IFD too high",
    "vetoed": "ruled out by one of the script's `rules`, or by its `policy`",
    "duplicate": "repeats of an earlier row",
    "suspect": "held until the teacher had seen them",
    "corrected": "answers that the teacher found wrong",
    "not_improved": "rewrites that the student turned down",
    "unscorable": "empty, malformed or cut off by max_length",
}
_DECISION_TYPES = (
    dict.fromkeys(("index", "step", "response_tokens", "duplicate_of"), pa.int64())
    | dict.fromkeys(("ifd", "rifd", "bits_per_byte", "weight", "evidence"), pa.float64())
    | dict.fromkeys(("status", "origin", "decision", "reason", "cause"), pa.string())
)


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[Any]]
    total: int


@dataclass
class Page:
    title: str
    summary: list[str]
    alerts: list[str]
    plots: list[plots.Plot]
    tables: list[Table]


def run_page(folder: RunFolder) -> Page:
    title, decisions = f"Curation of {folder.path.resolve().parent.name}", _decisions(folder)
    steps, rewrites = list(folder.read("steps")), list(folder.read("rewrites"))
    if decisions.empty or not steps:
        return Page(title, ["The run has made no decisions yet."], [], [], [])
    return Page(
        title,
        list(_run_summary(decisions, steps, folder.description())),
        [alert for step in steps for alert in step["alerts"]],
        plots.of_run(decisions, steps),
        [_rejected_table(decisions, folder), _rewrites_table(rewrites)],
    )


def scores_page(path: Path) -> Page:
    data, last = whole_dataset(path), "loss_instruction_alone"
    prefixes = [name.removesuffix(last) for name in data.column_names if name.endswith(last)]
    if not prefixes:
        raise ValueError(f"{path} has no score columns. Pass the output of `srt score`, or a run's folder.")
    names = {prefixes[-1] + name: name for name in ("index", "status", "ifd", "rifd", "response_tokens")}
    scores = data.select_columns(list(names)).to_pandas().rename(columns=names)
    numbers = ["ifd", "rifd", "response_tokens"]
    scores[numbers] = scores[numbers].apply(pd.to_numeric, errors="coerce")
    scored = scores[scores["status"] == OK]
    lines = [f"{len(scored):,} of {len(scores):,} rows have scores."]
    lines += [f"{count:,} are {status}." for status, count in scores["status"].value_counts().items() if status != OK]
    lines += [
        f"The median {label} is {scored[name].median():.2f}, and {(scored[name] >= 1).mean():.1%} are at 1 or above, "
        f"where {meaning}."
        for name, label, meaning in (
            ("ifd", "IFD", "the instruction doesn't help to predict the answer"),
            ("rifd", "r-IFD", "the answer doesn't help to guess the instruction"),
        )
        if scored[name].notna().any()
    ]
    worst = scores.sort_values(["rifd", "ifd"], ascending=False, na_position="first").head(_MOST_ROWS)
    form = detect_form(preview(data), ColumnOptions())
    rows = [
        [each["index"], each["status"], each["ifd"], each["rifd"], *shortened(*_texts(form, row))]
        for each, row in zip(worst.to_dict("records"), rows_at(data, worst.index), strict=True)
    ]
    columns = ["Row", "Status", "IFD", "r-IFD", "Instruction", "Answer"]
    table = Table("Rows, the most doubtful first", columns, rows, len(scores))
    return Page(f"Scores in {path.name}", lines, [], plots.of_scores(scored), [table])


def _decisions(folder: RunFolder) -> pd.DataFrame:
    text = folder.log("decisions").read_bytes()
    whole_lines = memoryview(text)[: text.rfind(b"\n") + 1]  # the run may be writing the last
    if not whole_lines:
        return pd.DataFrame()
    options = pyarrow.json.ParseOptions(pa.schema(_DECISION_TYPES), unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(pa.BufferReader(whole_lines), parse_options=options).to_pandas()


def _run_summary(decisions: pd.DataFrame, steps: list[dict[str, Any]], description: dict[str, Any]) -> Iterator[str]:
    kept, last = decisions["decision"] == "kept", steps[-1]
    totals = Counter(decisions["reason"].value_counts().to_dict())
    totals.update(("cause/" + decisions.loc[decisions["reason"] == Reason.MISALIGNED, "cause"]).dropna())
    totals.update(drawn=len(kept), kept=kept.sum(), rows=decisions["index"].nunique())
    totals.update(repeats=decisions.dropna(subset="duplicate_of")["index"].nunique())
    if steps[0]["step"] > 1:
        yield f"The logs of the steps before {steps[0]['step']:,} are missing."
    mode, teacher = Mode(description["options"]["curation_mode"]), description.get("teacher") or last["teacher"]
    first, *rest = summary(mode, totals, teacher)
    yield f"In {last['step']:,} steps, the run {first[0].lower()}{first[1:]}"
    yield from (f"{reason}: {meaning}." for reason, meaning in _REASONS.items() if totals[reason])
    yield from rest
    yield from (describe_stock_text(StockText(*each)) for each in description.get("stock_texts", ()))
    if last["gate"].get("active"):
        yield f"The gate estimates that {last['gate']['junk_share']:.0%} of recent answers don't fit their instruction."
    bits = decisions["bits_per_byte"].dropna()
    if fifth := len(bits) // 5:
        yield (
            f"The student's surprise at the answers went from {bits.head(fifth).median():.2f} bits per byte in the "
            f"first fifth of the run to {bits.tail(fifth).median():.2f} in the last."
        )
    tokens = decisions["response_tokens"]
    yield (
        f"Curation took {sum(step['seconds'] for step in steps):,.0f} s and read "
        f"{sum(step['tokens_scored'] for step in steps):,} tokens. Kept answers have {tokens[kept].sum():,.0f} tokens, "
        f"and rejected ones {tokens[~kept].sum():,.0f}."
    )


def _rejected_table(decisions: pd.DataFrame, folder: RunFolder) -> Table:
    latest = decisions[decisions["origin"] == "original"].drop_duplicates("index", keep="last")
    rejected = latest[latest["decision"] == "rejected"].iloc[::-1]
    # Rows that only lost their place are the least worth reading.
    shown = rejected.sort_values("reason", key=lambda reasons: reasons == "outranked", kind="stable").head(_MOST_ROWS)
    wanted = set(shown["index"])
    texts = {each["index"]: each["preview"] for each in folder.read("rows") if each["index"] in wanted}
    rows = [
        [
            each["index"],
            each["step"],
            each["reason"],
            _why(each),
            each["evidence"],
            each["ifd"],
            each["rifd"],
            *texts.get(each["index"], ["", ""]),
        ]
        for each in shown.to_dict("records")
    ]
    return Table(
        "Rejected rows",
        ["Row", "Step", "Reason", "Cause", "Evidence", "IFD", "r-IFD", "Instruction", "Answer"],
        rows,
        len(rejected),
    )


def _why(decision: dict[str, Any]) -> str:
    """Version 1 of the log has no causes."""
    cause = decision["cause"] if isinstance(decision["cause"], str) else decision["status"].removeprefix(OK)
    return next((f"{cause}: {check.meaning}" for check in CHECKS if check.cause == cause), cause)


def _rewrites_table(rewrites: list[dict[str, Any]]) -> Table:
    rows = []
    for each in rewrites[-_MOST_REWRITES:]:
        before, after = each["before"], each["after"] or {"instruction": "", "response": each["error"] or ""}
        new_instruction = after["instruction"] if each["phase"] == "instruction" else ""
        texts = shortened(before["instruction"], before["response"], new_instruction, after["response"])
        rows.append([each["index"], each["step"], each["verdict"], *texts])
    columns = ["Row", "Step", "Verdict", "Instruction", "Answer", "New instruction", "New answer"]
    return Table("Rewrites", columns, rows, len(rewrites))


def _texts(form: Any, row: Row) -> tuple[str, str]:
    try:
        messages = form.messages(row) if form else None
    except UnusableRow:
        messages = None
    return (text_of(messages, "user"), text_of(messages, "assistant")) if messages else (as_text(row), "")
