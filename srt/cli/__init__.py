"""The `srt` command. Each subcommand is a module, which imports nothing heavy until it runs: torch takes seconds."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from srt.cli import compare, export, generate, judge, merge, perplexity, recycle, report, score

_COMMANDS = (score, recycle, export, report, compare, perplexity, generate, judge, merge)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="srt", description="Score and curate instruction data; evaluate and merge models.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {module.__name__.rpartition(".")[2]: module for module in _COMMANDS}
    for name, module in commands.items():
        module.add_flags(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    flags = parser.parse_args(argv)
    try:
        commands[flags.command].run(flags)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"srt {flags.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
