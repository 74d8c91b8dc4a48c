"""Write the rows that a run kept, with its accepted rewrites."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_flag, add_output


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="A run's output_dir.")
    add_output(parser, "The file to write. By default, in RUN/curation and in the input's format.")
    instead = parser.add_mutually_exclusive_group()
    for name, help in (
        ("sound", "Write every row that wasn't found faulty, even if it was outranked or never drawn."),
        ("rejected", "Write the rejected rows and their reasons."),
    ):
        instead.add_argument(f"--{name}", help=help, dest="selection", action="store_const", const=name)
    add_flag(parser, "overrides_file", "A table with `index` and `decision`: rows to `keep` or `drop`.", type=Path)
    add_flag(parser, "column_prefix", "Put this before each added column's name.", default="curation_")


def run(flags: Namespace) -> None:
    from srt.console import say
    from srt.reporting.export import Selection, export

    selection = Selection(flags.selection or Selection.CURATED)
    path, account = export(
        flags.run, flags.output, selection, flags.column_prefix, flags.overwrite, flags.overrides_file
    )
    say(account)
    print(path)
