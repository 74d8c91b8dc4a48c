"""What a reviewer needs beside a decision: why a kept row is in doubt, and which text surprised the student."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from srt.data.encoding import Encoder
from srt.data.sample import Span
from srt.options import Reason
from srt.scoring.turns import Turn
from srt.selection.checks import Cause
from srt.selection.decision import Candidate, Decision

Numbers: TypeAlias = float | pd.Series

SURPRISING = "surprising"  # what a row is doubted for when no check has anything against it

# Each is passed by about one in twenty of the rows that are kept.
_LEAST_PROBABILITY, _LEAST_DOUBT = 0.15, 4.0
_SURPRISING_NATS = 3.0
_MOST_TOKENS = 8
_FOUND_BY_COMPARING_TEXT = (Cause.ECHO, Cause.LOOP)


def is_suspected(junk_probability: Numbers) -> bool | pd.Series:
    return junk_probability >= _LEAST_PROBABILITY


def is_doubtful(junk_probability: Numbers, doubt: Numbers) -> bool | pd.Series:
    return is_suspected(junk_probability) | (doubt >= _LEAST_DOUBT)


def grounds_of(decision: Decision, encoder: Encoder) -> dict[str, Any]:
    """More entries for the log's line on a row that a check has rejected, or that is in doubt. Most rows get none."""
    candidate = decision.candidate
    grounds: dict[str, Any] = {}
    if decision.reason == Reason.MISALIGNED and candidate.inspection.fault:
        cause: str = candidate.inspection.fault.cause
    elif (
        decision.is_kept and candidate.inspection.relevance and is_doubtful(candidate.junk_probability, candidate.doubt)
    ):
        cause = grounds["doubted_for"] = _suspicion(candidate)
    else:
        return grounds
    if cause not in _FOUND_BY_COMPARING_TEXT:
        grounds["surprising"] = list(_surprising_text(candidate, cause, encoder))
    return grounds


def _suspicion(candidate: Candidate) -> str:
    worst = max((finding for _, finding in candidate.inspection.observations), key=lambda each: each.probability)
    return worst.cause if is_suspected(worst.probability) else SURPRISING


def _surprising_text(candidate: Candidate, cause: str, encoder: Encoder) -> Iterator[Span]:
    """Spans of characters in `sample.response`."""
    turns, response = candidate.turns, candidate.sample.response
    if cause == Cause.CUT_OFF:  # the surprise is at an ending, which has no text, so the words before it stand for it
        cut = max(turns, key=lambda turn: turn.losses[len(turn.answer) :].sum())
        tokens = {cut: list(range(len(cut.answer))[-3:])}
    else:
        tokens = {turn: _surprising_tokens(turn, cause) for turn in turns}
    position = 0
    for turn in turns:
        said = turn.said.strip()
        if (start := response.find(said, position)) >= 0:
            yield from ((start + a, start + b) for a, b in _characters(turn, tokens.get(turn, []), encoder))
            position = start + len(said)


def _surprising_tokens(turn: Turn, cause: str) -> list[int]:
    surprise = turn.surprise[: len(turn.head)] if cause == Cause.UNRELATED else turn.surprise
    return sorted(at for at in np.argsort(-surprise)[:_MOST_TOKENS].tolist() if surprise[at] >= _SURPRISING_NATS)


def _characters(turn: Turn, tokens: list[int], encoder: Encoder) -> Iterator[Span]:
    """Where the tokens lie in what was said. The template's own text, such as a thought or a tool call, is skipped."""
    said, whole = turn.said.strip(), encoder.text(turn.answer) if tokens else ""
    shift = whole.rfind(said) if said in whole else whole.find(said[:32])  # `max_length` may have cut it short
    for at in tokens if shift >= 0 else ():
        start = len(encoder.text(turn.answer[:at]).rstrip("\N{REPLACEMENT CHARACTER}"))  # a character may span tokens
        stop = len(encoder.text(turn.answer[: at + 1]))
        if (text := whole[start:stop]).strip():
            start = stop - len(text.lstrip())
            if start >= shift and whole[start:stop] == said[start - shift : stop - shift]:
                yield start - shift, stop - shift
