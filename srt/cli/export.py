"""Write the rows that a run kept, with its accepted rewrites."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_flag


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="A run's output_dir.")
    add_flag(parser, "output", "The file to write. By default, in RUN/curation and in the input's format.", type=Path)
    add_flag(parser, "rejected", "Write the rejected rows and their reasons instead.", action="store_true")
    add_flag(parser, "column_prefix", "Put this before each added column's name.", default="curation_")


def run(flags: Namespace) -> None:
    from srt.console import say
    from srt.reporting.export import export

    path, count = export(flags.run, flags.output, flags.rejected, flags.column_prefix)
    say(f"Wrote {count:,} rows.")
    print(path)
