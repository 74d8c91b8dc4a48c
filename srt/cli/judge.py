"""Have a teacher compare two sets of answers, pair by pair and in both orders."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_options, add_output
from srt.cli.inputs import RUN_AGAIN, beside, claim_output, read_teacher
from srt.digest import digest
from srt.options import TeacherOptions


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("a", type=Path, help="One model's answers, with `instruction` and `output`.")
    parser.add_argument("b", type=Path, help="The other's answers to the same instructions.")
    add_output(parser, "Also write each pair's outcome to this file.")
    add_options(parser, TeacherOptions)


def run(flags: Namespace) -> None:
    from srt.console import show_table

    options = read_teacher(flags)
    output = claim_output(flags, flags.a, flags.b) if flags.output else None
    from srt.evaluation.judge import UNANSWERED, judge, read_pairs, summary
    from srt.reflection.teacher import chat_backend, open_calls

    pairs = read_pairs(flags.a, flags.b)
    with open_calls(chat_backend(options), options, beside(flags.a, "judge.sqlite"), f"judge {digest(pairs)}") as calls:
        outcomes = judge(pairs, calls)
    if output:
        output.write([each._asdict() | {"outcome": outcome} for each, outcome in zip(pairs, outcomes, strict=True)])
    show_table([f"{flags.a} against {flags.b}", ""], summary(pairs, outcomes))
    if UNANSWERED in outcomes:
        raise ConnectionError(f"{outcomes.count(UNANSWERED):,} pairs are unanswered and left out. {RUN_AGAIN}")
