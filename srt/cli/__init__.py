"""The `srt` command."""

import sys
from collections.abc import Sequence

from srt.cli.flags import build_parser


def main(argv: Sequence[str] | None = None) -> None:
    flags = build_parser().parse_args(argv)
    from srt.cli import commands

    try:
        getattr(commands, flags.command)(flags)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"srt {flags.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
