"""Two models on the same held-out rows: which is better, by how much, and what each cost."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from datasets import Dataset

from srt.console import say, show_table
from srt.data.forms import as_text, detect_form, required_column
from srt.data.tables import preview
from srt.evaluation.answers import Answerer, Prompt
from srt.evaluation.bootstrap import Difference, paired_difference
from srt.evaluation.formats import last_exchange_of
from srt.evaluation.held_out import count_seen
from srt.evaluation.overlap import exact_match, is_short, rouge_l
from srt.evaluation.perplexity import Fit, shared_fits
from srt.evaluation.spending import Spending, run_of
from srt.options import ColumnOptions
from srt.reporting.folder import write_json

FORMAT_VERSION = 1


class Measure(StrEnum):
    LOSS = "loss"
    BITS_PER_BYTE = "bits per byte"
    EXACT_MATCH = "exact match"
    ROUGE_L = "ROUGE-L"

    @property
    def lower_is_better(self) -> bool:
        return self in (Measure.LOSS, Measure.BITS_PER_BYTE)


class Marks(NamedTuple):
    """What each model got on one row, as a total over `size` tokens, bytes or rows."""

    a: float
    b: float
    size: int = 1


MarksByRow = dict[int, Marks]
Differences = dict[Measure, Difference]


@dataclass(frozen=True)
class Side:
    model: str
    run: str | None  # its id, if the model came from a run
    spending: Spending | None


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    overall: Differences
    groups: dict[str, Differences]

    @property
    def verdict(self) -> str:
        """One sentence. Groups don't count: among many, some differ by chance."""
        leads = defaultdict(list)
        for measure, each in self.overall.items():
            if each.is_measurable:
                is_a = (each.difference < 0) == measure.lower_is_better
                ours, theirs = (each.a, each.b) if is_a else (each.b, each.a)
                leads[(self.a if is_a else self.b).model].append(f"{measure} ({ours:.3f} against {theirs:.3f})")
        if not leads:
            rows = max(each.rows for each in self.overall.values())
            return f"There is no measurable difference between {self.a.model} and {self.b.model} on {rows:,} rows."
        return ", but ".join(f"{model} is better on {' and '.join(gains)}" for model, gains in leads.items()) + "."

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A header, and a line for each measure in each group."""
        return ["measure", "rows", "A", "B", "A - B"], [
            [f"{prefix}{measure}", f"{each.rows:,}", f"{each.a:.4f}", f"{each.b:.4f}", str(each)]
            for prefix, differences in [("", self.overall), *((f"{name}: ", of) for name, of in self.groups.items())]
            for measure, each in differences.items()
        ]

    def show(self) -> None:
        print(f"A: {self.a.model}\nB: {self.b.model}\n")
        show_table(*self.table())
        spent = [vars(side.spending) if side.spending else {} for side in (self.a, self.b)]
        if names := spent[0] | spent[1]:
            print()
            lines = [[name.replace("_", " "), *(_amount(side.get(name)) for side in spent)] for name in names]
            show_table(["spent", "A", "B"], lines)
        print(f"\n{self.verdict}")

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, "verdict": self.verdict, **asdict(self)})


def _amount(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"


@dataclass(frozen=True)
class Examiner:
    """Sets two models the same rows. One model is in memory at a time."""

    data: Dataset
    columns: ColumnOptions
    dtype: str = "auto"
    load_in_4bit: bool = False
    max_length: int | None = None
    max_new_tokens: int = 128
    batch_size: int = 16

    def compare(self, a: str, b: str, group_by: str | None = None) -> Comparison:
        groups = self._groups(group_by) if group_by else {}
        sides = self._side(a), self._side(b)
        fits = shared_fits([a, b], self.data, self.columns, self.dtype, self.max_length, self.load_in_4bit)
        if left_out := len(self.data) - len(fits[a]):
            say(f"{left_out:,} of {len(self.data):,} rows are left out: they are unusable, or too long for a model.")
        marks = _prediction_marks(fits[a], fits[b]) | self._answer_marks(a, b, list(fits[a]))
        by_group = {name: _differences(marks, rows) for name, rows in groups.items()}
        return Comparison(*sides, _differences(marks, range(len(self.data))), by_group)

    def _groups(self, name: str) -> dict[str, list[int]]:
        groups = defaultdict(list)
        for index, value in enumerate(self.data[required_column(self.data.column_names, name, "group_by")]):
            groups[as_text(value) or "(none)"].append(index)
        return dict(sorted(groups.items()))

    def _side(self, model: str) -> Side:
        run = run_of(model)
        if run is None:
            return Side(model, None, None)
        if seen := count_seen(self.data, (each["row"] for each in run.read("rows")), self.columns):
            say(f"{seen:,} of the {len(self.data):,} rows aren't held out: {model} had them in its training data.")
        return Side(model, run.description()["run"], Spending.of(run))

    def _answer_marks(self, a: str, b: str, rows: Sequence[int]) -> dict[Measure, MarksByRow]:
        form = detect_form(preview(self.data), self.columns)
        exchanges = {index: last_exchange_of(form, self.data[index]) for index in rows} if form else {}
        short = {index: each for index, each in exchanges.items() if is_short(each.answer)}
        if not short:
            return {}
        answers = [self._answers(model, [each.prompt for each in short.values()]) for model in (a, b)]
        return {
            measure: {
                index: Marks(mark(by_a, exchange.answer), mark(by_b, exchange.answer))
                for (index, exchange), by_a, by_b in zip(short.items(), *answers, strict=True)
            }
            for measure, mark in {Measure.EXACT_MATCH: exact_match, Measure.ROUGE_L: rouge_l}.items()
        }

    def _answers(self, model: str, prompts: Sequence[Prompt]) -> list[str]:
        with TemporaryDirectory() as folder:
            settings = self.dtype, Path(folder, "progress.sqlite"), self.max_new_tokens, self.batch_size
            with Answerer(model, *settings, load_in_4bit=self.load_in_4bit) as answerer:
                return answerer.answer(prompts)


def _prediction_marks(a: dict[int, Fit], b: dict[int, Fit]) -> dict[Measure, MarksByRow]:
    """A loss per token means the same for both models only where they cut the text alike."""
    if all(a[row].tokens == b[row].tokens for row in a):
        return {Measure.LOSS: {row: Marks(a[row].nats, b[row].nats, a[row].tokens) for row in a}}
    return {Measure.BITS_PER_BYTE: {row: Marks(a[row].bits, b[row].bits, a[row].size) for row in a}}


def _differences(marks: dict[Measure, MarksByRow], rows: Sequence[int]) -> Differences:
    chosen = {measure: [by_row[row] for row in rows if row in by_row] for measure, by_row in marks.items()}
    return {measure: paired_difference(*zip(*each, strict=True)) for measure, each in chosen.items() if each}
