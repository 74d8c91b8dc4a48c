"""A long text cut down to what a reviewer needs: its start, its end, and whatever is highlighted."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from srt.data.sample import Span

_START, _END, _AROUND = 160, 80, 30  # characters
_LEAST_FOLDED = 60


class Look(IntEnum):
    FOLDED = 0
    PLAIN = 1
    HIGHLIGHTED = 2


class Piece(NamedTuple):
    look: Look
    text: str  # empty for a folded piece that the page has no room for
    length: int


def excerpt(text: str, highlights: Sequence[Span], room: int) -> list[Piece]:
    """Folded pieces can be opened if the whole text has at most `room` characters."""
    looks = bytearray(len(text))

    def show(start: int, stop: int, look: Look) -> None:
        start = max(0, start)
        looks[start:stop] = bytes([look]) * len(looks[start:stop])

    show(0, _START, Look.PLAIN)
    show(len(text) - _END, len(text), Look.PLAIN)
    for start, stop in highlights:
        show(start - _AROUND, stop + _AROUND, Look.PLAIN)
    for look, start, stop in _runs(looks):
        if look == Look.FOLDED and stop - start < _LEAST_FOLDED:
            show(start, stop, Look.PLAIN)
    for start, stop in highlights:
        show(start, stop, Look.HIGHLIGHTED)
    return [
        Piece(look, "" if look == Look.FOLDED and len(text) > room else text[start:stop], stop - start)
        for look, start, stop in _runs(looks)
    ]


def _runs(looks: bytearray) -> list[tuple[Look, int, int]]:
    runs, start = [], 0
    for look, run in groupby(looks):
        runs.append((Look(look), start, start := start + len(bytes(run))))
    return runs
