"""Add exact IFD and r-IFD to every row of a data set."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from srt.cli.flags import add_data_and_model, add_flag, add_max_length, positive
from srt.cli.inputs import listed, read_columns, read_data


def add_flags(parser: ArgumentParser) -> None:
    add_data_and_model(parser)
    add_flag(parser, "output", "The file to write. Its suffix sets the format.", type=Path, required=True)
    add_flag(parser, "ifd_only", "Skip r-IFD, which is faster.", action="store_true")
    add_flag(parser, "column_prefix", "Put this before each score column's name.", default="")
    add_flag(parser, "scoring_token_budget", "Tokens in one pass. By default, set by the device.", type=positive)
    add_max_length(parser)


def run(flags: Namespace) -> None:
    from srt.console import say
    from srt.data.files import check_output, write_rows

    check_output(flags.output, flags.data)
    data = read_data(flags)
    from srt.scoring.dataset import score

    names = ("dtype", "max_length", "ifd_only", "column_prefix", "scoring_token_budget")
    scored = score(flags.model, data, **{name: getattr(flags, name) for name in names}, **vars(read_columns(flags)))
    write_rows(list(scored), flags.output)
    say(f"Wrote {flags.output}: {listed(Counter(scored[flags.column_prefix + 'status']))}.")
