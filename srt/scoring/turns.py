"""A row as the checks see it: each trained answer, with what the student has made of it so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from srt.data.sample import IGNORED, Sample, Tokens, answer_places
from srt.kernels.tree import Query

_MOST_CHARACTERS = 2000
_FINEST_ASCII = 0.5  # digits and signs take a token each, but are no foreign script


@dataclass(frozen=True, eq=False)
class Turn:
    context: Tokens  # all that training sees before the answer
    answer: Tokens
    ending: Tokens  # the token that closes the answer, unless `max_length` has cut it off
    asked: str  # the user's last words before it
    said: str
    instruction: Tokens
    kind: int
    opening: int  # tokens that many of the pool's answers start with
    head: Tokens  # the answer's first tokens, which hold nearly all of the evidence that it fits its instruction
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))  # of the answer and its ending, as far as read
    entropies: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def is_whole(self) -> bool:
        return len(self.losses) >= len(self.answer)

    @property
    def tokens_per_byte(self) -> float:
        """Of what was asked. A tokenizer cuts finely the languages that its model has seen little of."""
        fineness = len(self.instruction) / max(1, len(edges_of(self.asked).encode()))
        return min(fineness, _FINEST_ASCII) if self.asked.isascii() else fineness

    @property
    def surprise(self) -> np.ndarray:
        """How much less likely each of the answer's tokens was than the student expected it to be."""
        return (self.losses - self.entropies)[: len(self.answer)]

    @property
    def head_query(self) -> Query:
        return Query.of(self.context, self.head)

    @property
    def whole_query(self) -> Query:
        return Query.of(self.context, self.answer + self.ending)

    def read(self, predictions: np.ndarray) -> Self:
        return replace(self, losses=predictions[0], entropies=predictions[1])

    def only_head(self) -> Self:
        return self.read(np.array([self.losses, self.entropies])[:, : len(self.head)])

    def read_in_row(self, predictions: np.ndarray) -> Self:
        """From the predictions for each token of the row, which are NaN where it has no label."""
        own = predictions[:, len(self.context) : len(self.context) + len(self.answer + self.ending)]
        return self.read(own[:, np.logical_and.accumulate(np.isfinite(own[0]))])


def edges_of(text: str) -> str:
    """A long text without its middle."""
    return text[:_MOST_CHARACTERS] + text[_MOST_CHARACTERS:][-_MOST_CHARACTERS:]


def is_read_by_training(sample: Sample) -> bool:
    """Whether the training pass predicts every token of the answers."""
    return not any(IGNORED in sample.labels[start:stop] for start, stop in sample.response_spans)


def texts_of_turns(sample: Sample) -> Iterator[tuple[str, str]]:
    """What was asked and what was said, for each of a sample's response spans."""
    places: Sequence[int] = answer_places(sample.messages)
    for number in range(len(sample.response_spans)):
        if number >= len(places):
            yield sample.instruction.strip(), sample.response
            continue
        asked = [message["content"] for message in sample.messages[: places[number]] if message["role"] == "user"]
        yield (asked[-1] if asked else sample.instruction).strip(), sample.messages[places[number]]["content"]
