"""What each command does. Each imports only what it needs, since torch alone takes seconds."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from srt.console import say, show_table
from srt.data.files import check_output, whole_dataset, write_rows
from srt.digest import digest
from srt.extras import require
from srt.options import ColumnOptions, TeacherOptions

_RUN_AGAIN = (
    "Run the same command again, with a higher --teacher_max_calls if that ran out. No reply is paid for twice."
)


def score(flags: Namespace) -> None:
    check_output(flags.output, flags.data)
    data = _data(flags)
    from srt.scoring.dataset import score

    names = ("dtype", "max_length", "ifd_only", "column_prefix", "scoring_token_budget")
    scored = score(flags.model, data, **{name: getattr(flags, name) for name in names}, **vars(_columns(flags)))
    write_rows(list(scored), flags.output)
    say(f"Wrote {flags.output}: {_listed(Counter(scored[flags.column_prefix + 'status']))}.")


def recycle(flags: Namespace) -> None:
    check_output(flags.output, flags.data)
    data, options = _data(flags), _teacher(flags)
    from srt.curation.recycle import UNANSWERED, recycle
    from srt.reflection.teacher import Reflection
    from srt.scoring.dataset import load_scorer

    reflection = Reflection(options)
    reflection.connect()
    scorer = load_scorer(flags.model, data, _columns(flags), dtype=flags.dtype, max_length=flags.max_length)
    say(f"{len(data):,} rows take up to {2 * len(data):,} calls.")
    with reflection.open(_beside(flags.output, "teacher.sqlite"), f"recycle {flags.output.resolve()}") as calls:
        rows, outcomes = recycle(data, scorer, reflection, calls)
    write_rows(rows, flags.output)
    say(f"Wrote {flags.output}: {_listed(outcomes)}.")
    if outcomes[UNANSWERED]:
        raise ConnectionError(f"{outcomes[UNANSWERED]:,} rows are unanswered and left out. {_RUN_AGAIN}")


def export(flags: Namespace) -> None:
    from srt.reporting.export import export

    path, count = export(flags.run, flags.output, flags.rejected, flags.column_prefix)
    say(f"Wrote {count:,} rows.")
    print(path)


def report(flags: Namespace) -> None:
    require("matplotlib", "The report")
    from srt.reporting.report import write_report

    print(write_report(flags.run, flags.output))


def perplexity(flags: Namespace) -> None:
    data = _data(flags)
    from srt.evaluation.perplexity import compare

    fits, rows = compare(flags.model, data, _columns(flags), flags.dtype, flags.max_length)
    say(f"Compared on the {rows:,} of {len(data):,} rows that every model reads whole. The best is first.")
    show_table(
        ["model", "tokens", "loss", "perplexity", "bits per byte"],
        [
            [name, fit.tokens, f"{fit.loss:.4f}", f"{fit.perplexity:.2f}", f"{fit.bits_per_byte:.4f}"]
            for name, fit in fits
        ],
    )


def generate(flags: Namespace) -> None:
    check_output(flags.output, flags.data)
    data = _data(flags)
    from srt.evaluation.answers import Answerer
    from srt.evaluation.formats import task_for

    task = task_for(data, _columns(flags), flags.output)
    progress = _beside(flags.output, "progress.sqlite")
    with Answerer(
        flags.model, flags.dtype, progress, flags.max_new_tokens, flags.batch_size, flags.prompt_template
    ) as answerer:
        write_rows(task(answerer, flags.name or Path(flags.model).resolve().name), flags.output)
    print(flags.output)


def judge(flags: Namespace) -> None:
    options = _teacher(flags)
    if flags.output:
        check_output(flags.output, flags.a, flags.b)
    from srt.evaluation.judge import UNANSWERED, judge, read_pairs, summary
    from srt.reflection.teacher import chat_backend, open_calls

    pairs = read_pairs(flags.a, flags.b)
    say(f"{len(pairs):,} pairs take up to {2 * len(pairs):,} calls.")
    with open_calls(
        chat_backend(options), options, _beside(flags.a, "judge.sqlite"), f"judge {digest(pairs)}"
    ) as calls:
        outcomes = judge(pairs, calls)
    if flags.output:
        write_rows(
            [each._asdict() | {"outcome": outcome} for each, outcome in zip(pairs, outcomes, strict=True)], flags.output
        )
    show_table([f"{flags.a} against {flags.b}", ""], summary(pairs, outcomes))
    if UNANSWERED in outcomes:
        raise ConnectionError(f"{outcomes.count(UNANSWERED):,} pairs are unanswered and left out. {_RUN_AGAIN}")


def _columns(flags: Namespace) -> ColumnOptions:
    return ColumnOptions.read_from(flags)


def _data(flags: Namespace) -> Any:
    return whole_dataset(flags.data, _columns(flags), flags.split)


def _teacher(flags: Namespace) -> TeacherOptions:
    options = TeacherOptions.read_from(flags)
    options.check_teacher()
    if not options.teacher_model:
        raise ValueError("Name a teacher with --teacher_model, and its server, if any, with --teacher_base_url.")
    return options


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
