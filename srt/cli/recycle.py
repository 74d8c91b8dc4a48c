"""Rewrite a data set with a teacher and a frozen student, as the paper does. Run it again to resume."""

from argparse import ArgumentParser, Namespace

from srt.cli.flags import add_data_and_model, add_max_length, add_options, add_output
from srt.cli.inputs import RUN_AGAIN, beside, claim_output, listed, read_columns, read_data, read_teacher
from srt.options import TeacherOptions


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser)
    add_output(parser, "The file to write. Its suffix sets the format.", required=True)
    add_max_length(parser)
    add_options(parser, TeacherOptions)


def run(flags: Namespace) -> None:
    from srt.console import say

    output = claim_output(flags, flags.data)
    data, options = read_data(flags), read_teacher(flags)
    from srt.curation.recycle import recycle
    from srt.reflection.teacher import Teacher
    from srt.scoring.dataset import load_scorer

    teacher = Teacher(options)
    teacher.connect()
    scorer = load_scorer(flags.model, data, read_columns(flags), dtype=flags.dtype, max_length=flags.max_length)
    with teacher.open(beside(flags.output, "teacher.sqlite"), f"recycle {flags.output.resolve()}") as calls:
        result = recycle(data, scorer, teacher, calls)
        spent = calls.reading()
    output.write(result.rows)
    for phase, verdicts in result.verdicts.items():
        say(f"New {phase}s: {listed(verdicts) or 'none were asked for'}.")
    say("Spent {calls:,} calls and {tokens:,} tokens: {input_tokens:,} in, {output_tokens:,} out.".format(**spent))
    say(f"Wrote {flags.output}: {listed(result.outcomes)}.")
    if result.unanswered:
        raise ConnectionError(f"{result.unanswered:,} rows are unanswered and left out. {RUN_AGAIN}")
    if result.unreadable and (not result.rows or 2 * result.unreadable > len(data)):
        raise ValueError(
            f"{result.unreadable:,} of {len(data):,} rows got no usable reply. If replies are cut_off, raise "
            "--teacher_max_tokens. If they are malformed or refused, try another teacher."
        )
