"""Scores that are written down as they come, so that a command that was killed goes on where it stopped."""

import json
from contextlib import suppress
from pathlib import Path

from srt.data.sample import Row
from srt.digest import digest


class Progress:
    """A line for each chunk of rows, under a key that changes with the rows and with `settings`."""

    def __init__(self, path: Path, settings: object) -> None:
        self.path, self._settings = path, settings
        self._done: dict[str, list[Row]] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # the line that was being written
                self._done |= json.loads(line)

    def recall(self, start: int, rows: list[Row]) -> list[Row] | None:
        return self._done.get(self._key(start, rows))

    def keep(self, start: int, rows: list[Row], scores: list[Row]) -> None:
        with self.path.open("a") as file:  # the line end comes first, to close any line that was cut short
            file.write("\n" + json.dumps({self._key(start, rows): scores}))

    def _key(self, start: int, rows: list[Row]) -> str:
        return digest([self._settings, start, rows])
