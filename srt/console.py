"""What we tell the person who started the run."""

import os
import sys
from collections.abc import Sequence

from tqdm import tqdm


def say(message: str) -> None:
    """Print once per job, without breaking a progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(f"[srt] {message}", file=sys.stderr)


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [list(map(str, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())
