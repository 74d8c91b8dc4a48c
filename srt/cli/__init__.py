"""The `srt` command. Each subcommand is a module, which imports nothing heavy until it runs: torch takes seconds."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from srt.cli import export, generate, judge, perplexity, recycle, report, score

_COMMANDS = (score, recycle, export, report, perplexity, generate, judge)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="srt", description="Score, curate and evaluate instruction data.")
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
