"""A long text cut down to what a reviewer needs: its start, its end, and whatever is highlighted."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, groupby
from typing import NamedTuple

from srt.data.sample import Span

_START, _END, _AROUND, _WORD = 160, 80, 30, 16  # characters
_LEAST_FOLDED = 120
_MOST_TURNS = 8  # that are set apart
_GAP = "\n\n"


class Look(IntEnum):
    FOLDED = 0
    PLAIN = 1
    HIGHLIGHTED = 2
    BETWEEN_TURNS = 3


class Piece(NamedTuple):
    look: Look
    text: str  # empty for a folded piece that the page has no room for
    length: int


def joined(turns: Sequence[str]) -> str:
    """As in a sample's `instruction` and `response`."""
    return _GAP.join(turns)


def excerpt(turns: Sequence[str], highlights: Sequence[Span], room: int) -> list[Piece]:
    """Spans count in the joined turns. Folded pieces can be opened if those have at most `room` characters."""
    text = joined(turns)
    looks = bytearray(len(text))
    gaps = [(stop - len(_GAP), stop) for stop in accumulate(len(turn) + len(_GAP) for turn in turns[:-1])][:_MOST_TURNS]

    def show(start: int, stop: int, look: Look) -> None:
        start = max(0, start)
        looks[start:stop] = bytes([look]) * len(looks[start:stop])

    show(0, _START, Look.PLAIN)
    show(len(text) - _END, len(text), Look.PLAIN)
    for start, stop in (*highlights, *gaps):
        show(start - _AROUND, stop + _AROUND, Look.PLAIN)
    for look, start, stop in _runs(looks):
        if look == Look.FOLDED and stop - start < _LEAST_FOLDED:
            show(start, stop, Look.PLAIN)
        elif look == Look.FOLDED:  # fold whole words, where there are words
            show(start, max(start, text.find(" ", start, start + _WORD)), Look.PLAIN)
            show(text.rfind(" ", stop - _WORD, stop) + 1 or stop, stop, Look.PLAIN)
    for start, stop in highlights:
        show(start, stop, Look.HIGHLIGHTED)
    for start, stop in gaps:
        show(start, stop, Look.BETWEEN_TURNS)
    return [
        Piece(look, "" if look == Look.FOLDED and len(text) > room else text[start:stop], stop - start)
        for look, start, stop in _runs(looks)
    ]


def _runs(looks: bytearray) -> list[tuple[Look, int, int]]:
    runs, start = [], 0
    for look, run in groupby(looks):
        runs.append((Look(look), start, start := start + len(bytes(run))))
    return runs
