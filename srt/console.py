"""What we tell the person who started the run."""

import logging
import os
import sys
from collections.abc import Sequence

from tqdm import tqdm


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(f"[srt] {self.format(record)}", file=sys.stderr)


_logger = logging.getLogger("srt")
_logger.addHandler(_AboveProgressBars())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False


def say(message: str, level: int = logging.INFO) -> None:
    """Log once per job."""
    if os.environ.get("RANK", "0") == "0":
        _logger.log(level, message)


def warn(message: str) -> None:
    say(message, logging.WARNING)


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [list(map(str, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())
