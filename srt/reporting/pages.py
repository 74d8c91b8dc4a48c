"""What the report says."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pandas as pd
from datasets import Dataset

from srt.data.files import whole_dataset
from srt.data.sample import OK
from srt.data.tables import rows_at
from srt.digest import digest
from srt.options import REJECTIONS, ColumnOptions, Mode, Reason
from srt.reporting import explanations, plots
from srt.reporting.census import Counts
from srt.reporting.decisions import Decisions, read_decisions
from srt.reporting.display import shortened
from srt.reporting.evaluation import Compared, Table, compared, loss_curves
from srt.reporting.excerpts import joined
from srt.reporting.folder import RunFolder
from srt.reporting.review import Group, Review, Shown, review_scores, review_verdicts, texts_of
from srt.reporting.summary import describe_stock_text, findings, summary
from srt.scoring.scores import SCORE_COLUMNS
from srt.selection.repeats import StockText

_MOST_REWRITES, _MOST_FAULTS = 300, 10
_VERDICT_NUMBERS = ("evidence", "junk_probability", "doubt", "duplicate_of")


class Figure(NamedTuple):
    number: int
    caption: str


class Fault(NamedTuple):
    label: str
    meaning: str
    rows: int


@dataclass
class Page:
    title: str
    summary: list[str]
    key: str = ""  # under which a browser remembers the marks
    figures: list[Figure] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    stock_texts: list[str] = field(default_factory=list)  # apart from the summary, whose backticks are markup
    alerts: list[str] = field(default_factory=list)
    charts: list[plots.Plot] = field(default_factory=list)
    comparison: Compared | None = None
    review: Review | None = None
    rewrites: Table | None = None
    rewrites_in_all: int = 0


def run_page(folder: RunFolder) -> Page:
    title, table = f"Curation of {folder.path.resolve().parent.name}", read_decisions(folder)
    description, steps, rewrites = folder.description(), list(folder.read("steps")), list(folder.read("rewrites"))
    if table.empty or not steps:
        return Page(title, ["The run has made no decisions yet."])
    decisions, mode = Decisions(table), Mode(description["options"]["curation_mode"])
    counts, teacher = decisions.counts(), description.get("teacher") or steps[-1]["teacher"]
    if teacher:  # version 1 counted a rewrite again in each epoch
        teacher = teacher | {"trained_on": counts.rewritten}
    rejected, fetch = decisions.rejected(), partial(_logged_texts, folder)
    review = review_verdicts(rejected, decisions.doubtful(), fetch, description.get("marks", ()))
    return Page(
        title,
        summary=[*summary(mode, counts, teacher), *_course_of_run(table, steps)],
        key=description["run"],
        figures=_figures(counts, review, are_final=mode != Mode.OBSERVE),
        faults=_faults(rejected),
        stock_texts=[describe_stock_text(StockText(*each)) for each in description.get("stock_texts", ())],
        alerts=[alert for step in steps for alert in step["alerts"]],
        charts=plots.of_run(table, steps, teacher, loss_curves(folder)),
        comparison=compared(folder),
        review=review,
        rewrites=_rewrites_table(rewrites[-_MOST_REWRITES:]),
        rewrites_in_all=len(rewrites),
    )


def scores_page(path: Path) -> Page:
    data, last = whole_dataset(path), "loss_instruction_alone"
    prefixes = [name.removesuffix(last) for name in data.column_names if name.endswith(last)]
    if not prefixes:
        raise ValueError(f"{path} has no score columns. Pass the output of `srt score`, or a run's folder.")
    prefix, verdicts = prefixes[-1], ("reason", "cause", *_VERDICT_NUMBERS)
    has_verdicts = {prefix + name for name in verdicts} <= set(data.column_names)
    names = {prefix + name: name for name in (*SCORE_COLUMNS, *verdicts * has_verdicts)}
    scores = data.select_columns(list(names)).to_pandas().rename(columns=names).replace("", None)
    numbers = ["index", "ifd", "rifd", *_VERDICT_NUMBERS * has_verdicts]  # a CSV holds them as text
    scores[numbers] = scores[numbers].apply(pd.to_numeric, errors="coerce")
    scores = scores.dropna(subset="index").astype({"index": int})
    fetch = partial(_scored_texts, data.remove_columns(list(names)), scores["index"])
    page = Page(
        f"Scores in {path.name}", list(_describe_scores(scores)), digest([path.resolve(), path.stat().st_mtime])
    )
    if not has_verdicts:
        page.charts, page.review = plots.of_scores(scores), review_scores(scores, fetch)
        return page
    decisions = Decisions(scores.assign(origin="original"))
    counts = decisions.counts()
    page.summary[:0] = findings(counts, "training would keep")
    page.faults = _faults(decisions.rejected())
    page.review = review_verdicts(decisions.rejected(), decisions.doubtful(), fetch)
    page.figures, page.charts = _figures(counts, page.review, are_final=False), plots.of_verdicts(scores)
    return page


def _figures(counts: Counts, review: Review, are_final: bool) -> list[Figure]:
    rows, rejected, were = counts.outcomes.total(), counts.rows(*REJECTIONS), "" if are_final else "would be "
    faulty = counts.rows(*(reason for reason in REJECTIONS if reason.is_fault))
    return [
        Figure(rows, "distinct rows"),
        Figure(rows - rejected, f"{were}kept"),
        Figure(faulty, f"{were}rejected as faulty"),
        *([Figure(rejected - faulty, "sound, but passed over")] if rejected > faulty else []),
        Figure(review.totals[Group.DOUBTFUL], "of the kept are worth a look"),
        *([Figure(counts.rewritten, "rewritten")] if counts.rewritten else []),
    ]


def _faults(rejected: pd.DataFrame) -> list[Fault]:
    """The commonest, with the number of distinct rows that each has cost."""
    rows = Counter[tuple[str, str]]()
    causes = rejected["cause"].fillna(rejected["status"].replace(OK, ""))  # version 1 of the log has no causes
    for (word, cause), count in rejected.groupby(["reason", causes]).size().items():
        if (reason := Reason(word)).is_fault:
            rows[explanations.label(reason, cause), explanations.meaning(reason, cause)] += count
    return [Fault(*words, count) for words, count in rows.most_common(_MOST_FAULTS)]


def _course_of_run(table: pd.DataFrame, steps: list[dict[str, Any]]) -> Iterator[str]:
    kept, last = table["decision"] == "kept", steps[-1]
    if steps[0]["step"] > 1:
        yield f"The logs of the steps before {steps[0]['step']:,} are missing."
    if last["gate"].get("active"):
        yield f"An estimated {last['gate']['junk_share']:.0%} of recent answers don't fit their instruction."
    bits = table["bits_per_byte"].dropna()
    if fifth := len(bits) // 5:
        yield (
            f"The student's surprise at the answers went from {bits.head(fifth).median():.2f} bits per byte in the "
            f"first fifth of the run to {bits.tail(fifth).median():.2f} in the last."
        )
    tokens = table["response_tokens"]
    yield (
        f"In {last['step']:,} steps, curation took {sum(step['seconds'] for step in steps):,.0f} s and read "
        f"{sum(step['tokens_scored'] for step in steps):,} tokens. Kept answers have {tokens[kept].sum():,.0f} tokens, "
        f"and rejected ones {tokens[~kept].sum():,.0f}."
    )


def _describe_scores(scores: pd.DataFrame) -> Iterator[str]:
    scored = scores[scores["status"] == OK]
    yield f"{len(scored):,} of {len(scores):,} rows have scores."
    yield from (f"{count:,} are {status}." for status, count in scores["status"].value_counts().items() if status != OK)
    for name, label, meaning in (
        ("ifd", "IFD", "the instruction doesn't help to predict the answer"),
        ("rifd", "r-IFD", "the answer doesn't help to guess the instruction"),
    ):
        if scored[name].notna().any():
            yield (
                f"The median {label} is {scored[name].median():.2f}, and {(scored[name] >= 1).mean():.1%} are at 1 or "
                f"above, where {meaning}."
            )


def _logged_texts(folder: RunFolder, indices: list[int]) -> dict[int, Shown]:
    """The whole texts, if the columns alone give what the run read. With a `formatting_func`, they may not."""
    logged = list(folder.rows_at(set(indices)))
    columns = ColumnOptions.read_from(SimpleNamespace(**folder.description()["options"]))
    texts = {}
    for each, shown in zip(logged, texts_of([each["row"] for each in logged], columns), strict=True):
        instruction, answer = each["preview"]
        is_as_read = shortened(joined(shown.instructions), joined(shown.answers)) == [instruction, answer]
        texts[each["index"]] = shown if is_as_read else Shown(each["row"], [instruction], [answer])
    return texts


def _scored_texts(data: Dataset, index: pd.Series, wanted: list[int]) -> dict[int, Shown]:
    """A file may have been sorted or filtered since, so a row's `index` need not be its position."""
    found = index[index.isin(wanted)]
    return dict(zip(found, texts_of(rows_at(data, found.index), ColumnOptions()), strict=True))


def _rewrites_table(rewrites: list[dict[str, Any]]) -> Table:
    rows = []
    for each in rewrites:
        before, after = each["before"], each["after"] or {"instruction": "", "response": each["error"] or ""}
        new_instruction = after["instruction"] if each["phase"] == "instruction" else ""
        texts = shortened(before["instruction"], before["response"], new_instruction, after["response"])
        rows.append([each["index"], each["step"], each["verdict"], *texts])
    return Table(["Row", "Step", "Verdict", "Instruction", "Answer", "New instruction", "New answer"], rows)
