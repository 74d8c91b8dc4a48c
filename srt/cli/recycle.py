"""Rewrite a data set with a teacher and a frozen student, as the paper does. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_data_and_model, add_flag, add_max_length, add_options
from srt.cli.inputs import RUN_AGAIN, beside, listed, read_columns, read_data, read_teacher
from srt.options import TeacherOptions


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser)
    add_flag(parser, "output", "The file to write. Its suffix sets the format.", type=Path, required=True)
    add_max_length(parser)
    add_options(parser, TeacherOptions)


def run(flags: Namespace) -> None:
    from srt.console import say
    from srt.data.files import check_output, write_rows

    check_output(flags.output, flags.data)
    data, options = read_data(flags), read_teacher(flags)
    from srt.curation.recycle import UNANSWERED, recycle
    from srt.reflection.teacher import Teacher
    from srt.scoring.dataset import load_scorer

    reflection = Teacher(options)
    reflection.connect()
    scorer = load_scorer(flags.model, data, read_columns(flags), dtype=flags.dtype, max_length=flags.max_length)
    say(f"{len(data):,} rows take up to {2 * len(data):,} calls.")
    with reflection.open(beside(flags.output, "teacher.sqlite"), f"recycle {flags.output.resolve()}") as calls:
        rows, outcomes = recycle(data, scorer, reflection, calls)
    write_rows(rows, flags.output)
    say(f"Wrote {flags.output}: {listed(outcomes)}.")
    if outcomes[UNANSWERED]:
        raise ConnectionError(f"{outcomes[UNANSWERED]:,} rows are unanswered and left out. {RUN_AGAIN}")
