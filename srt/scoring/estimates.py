"""IFD and r-IFD from the first tokens of each side, corrected by a few rows that are scored in full."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from srt.data.sample import Sample, Tokens
from srt.kernels.tree import Query
from srt.scoring.scores import Scorer, Scores
from srt.scoring.turns import Turn

_START_TOKENS = 4  # after these, it hardly matters how a text was introduced
_TRUST_IN_USUAL = 0.25
# The weights on each line's features, which serve until the data gives better.
_USUAL_WEIGHTS = ((1.1, -0.7), (0.0, -1.3, -1.0, -7.5), (0.8, -0.8), (0.05, -1.6, -2.3, -0.55))

Line = list[float]  # one quantity of one row: a raw value and its features, and in a pair then the true value


class Glance(NamedTuple):
    """The losses that an estimate needs, beside those of the answer in its context."""

    answer_after_blank: np.ndarray
    answer_alone: np.ndarray
    instruction: np.ndarray
    instruction_alone: np.ndarray

    @staticmethod
    def queries(sample: Sample, first: Turn, scorer: Scorer, blank: Tokens) -> list[Query]:
        """A line break stands for the reverse request, whose ten tokens would add a third to the cost of a row."""
        answer, instruction = first.answer[:_START_TOKENS], sample.instruction_ids[:_START_TOKENS]
        return [
            Query.of(blank, first.head),
            scorer.alone(answer),
            Query.of(scorer.start + answer + scorer.request[:1], instruction),
            scorer.alone(instruction),
        ]


def sketch(sample: Sample, turns: Sequence[Turn], glance: Glance) -> list[Line]:
    """A line for each of: the answer's loss, log IFD, the instruction's loss, and log r-IFD."""
    answer, instruction, head = sample.response_ids, sample.instruction_ids, turns[0].head
    read = np.concatenate([turn.losses[: len(turn.answer)] for turn in turns])
    seen = instruction[: len(glance.instruction)]
    alone = np.concatenate([glance.answer_alone, glance.answer_after_blank[_START_TOKENS:]])
    unread, past_head, unseen = (
        1 - len(part) / len(whole) for part, whole in ((read, answer), (head, answer), (seen, instruction))
    )
    saved = alone.sum() - read[: len(head)].sum()
    reverse = (glance.instruction.sum() - glance.instruction_alone.sum()) / len(instruction)
    # Past the first tokens, one side mostly saves on the words and phrases that it shares with the other.
    phrases = (set(pairwise(answer)) & set(pairwise(instruction))) - set(pairwise(head))
    counts = (_shared(answer, instruction, head, instruction), len(phrases), len(turns) - 1)
    lines = [
        (read.mean(), unread, unread * read.mean()),
        (-saved / len(answer), past_head, *(count / len(answer) for count in counts)),
        (glance.instruction.mean(), unseen, unseen * glance.instruction.mean()),
        (
            reverse,
            1 - (1 - unseen) * min(1, _START_TOKENS / len(answer)),
            _shared(answer, instruction, head[:_START_TOKENS], seen) / len(instruction),
            1 - unseen,
            reverse,
        ),
    ]
    return [list(map(float, line)) for line in lines]


def paired(sketched: Sequence[Line], exact: Scores) -> list[Line]:
    truth = [exact.loss_response, math.log(exact.ifd or 1), exact.loss_instruction, math.log(exact.rifd or 1)]
    return [[*line, true or 0.0] for line, true in zip(sketched, truth, strict=True)]


@dataclass(frozen=True, eq=False)
class Estimator:
    weights: list[np.ndarray]
    errors: dict[str, float]  # the median relative error of IFD and of r-IFD, on the rows that it was fitted to

    @classmethod
    def fit(cls, pairs: Sequence[list[Line]], answer_pairs: Sequence[Line]) -> "Estimator":
        """The training pass gives the true loss of each answer that it reads, so that has pairs of its own."""
        weights, errors = [np.array(usual) for usual in _USUAL_WEIGHTS], []
        if not pairs:
            return cls(weights, {})
        _, *others = zip(*pairs, strict=True)
        for own, lines in zip(weights, map(np.array, (answer_pairs, *others)), strict=True):
            features, gap = lines[:, 1:-1], lines[:, -1] - lines[:, 0]
            inertia = features.T @ features + _TRUST_IN_USUAL * np.eye(len(own))
            own += np.linalg.solve(inertia, features.T @ (gap - features @ own))
            # Least squares centres the mean. The charts show that for the answer's loss, and medians for the rest.
            telling = features[:, 0] > 0.3
            if own is not weights[0] and telling.sum() >= 8:
                own[0] += np.median((gap - features @ own)[telling] / features[telling, 0])
            errors.append(float(np.median(np.abs(np.expm1(features @ own - gap)))))
        return cls(weights, {"ifd_error": errors[1], "rifd_error": errors[3]})

    def scores(self, sample: Sample, sketched: Sequence[Line]) -> Scores:
        answer, log_ifd, instruction, log_rifd = (
            raw + own @ features for own, (raw, *features) in zip(self.weights, sketched, strict=True)
        )
        answer, instruction = np.maximum((answer, instruction), 0)
        return Scores.of(
            sample, [float(each) for each in (answer, answer - log_ifd, instruction, instruction - log_rifd)]
        )


def is_current(pair: Sequence[Line]) -> bool:
    """Whether a saved pair has today's features."""
    return [len(line) - 2 for line in pair] == list(map(len, _USUAL_WEIGHTS))


def _shared(answer: Tokens, instruction: Tokens, answer_read: Tokens, instruction_read: Tokens) -> int:
    return len((set(answer) & set(instruction)) - (set(answer_read) & set(instruction_read)))
