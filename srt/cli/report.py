"""Write one HTML page about a run, or about the output of `srt score`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from srt.cli.flags import add_output
from srt.extras import require


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="A run's output_dir, or a scored file.")
    add_output(parser, "The page to write. By default, beside what it reports on.")


def run(flags: Namespace) -> None:
    require("matplotlib", "The report")
    from srt.data.outputs import Output
    from srt.reporting.report import write_report

    output = flags.output and Output(flags.output, ("report",), flags.overwrite)
    print(write_report(flags.run, flags.output))
    if output:
        output.sign()
