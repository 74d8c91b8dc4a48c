"""IFD and r-IFD from the first tokens of each side, corrected by a few rows that are scored in full."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from srt.data.sample import Sample, Tokens
from srt.kernels.tree import Query
from srt.scoring.scores import Scorer, Scores
from srt.scoring.turns import Turn

_START_TOKENS = 4  # after these, it hardly matters how a text was introduced
# Each quantity has a raw value and two features. These weights on the features serve until the data gives better.
_USUAL_WEIGHTS = np.array([(1.1, -0.7), (0.0, -2.2), (0.8, -0.8), (-0.2, -1.7)])
_TRUST_IN_USUAL = np.diag([0.3, 0.2])


class Glance(NamedTuple):
    """The losses that an estimate needs, beside those of the answer in its context."""

    answer_after_blank: np.ndarray
    answer_alone: np.ndarray
    instruction: np.ndarray
    instruction_alone: np.ndarray

    @staticmethod
    def queries(sample: Sample, first: Turn, scorer: Scorer, blank: Tokens) -> list[Query]:
        answer, instruction = first.answer[:_START_TOKENS], sample.instruction_ids[:_START_TOKENS]
        return [
            Query.of(blank, first.head),
            scorer.alone(answer),
            scorer.reverse(answer, instruction),
            scorer.alone(instruction),
        ]


def sketch(sample: Sample, turns: Sequence[Turn], glance: Glance) -> np.ndarray:
    """A raw value and two features for each of: the answer's loss, log IFD, the instruction's loss, and log r-IFD."""
    answer, instruction, head = sample.response_ids, sample.instruction_ids, turns[0].head
    read = np.concatenate([turn.losses[: len(turn.answer)] for turn in turns])
    seen = instruction[: len(glance.instruction)]
    alone = np.concatenate([glance.answer_alone, glance.answer_after_blank[_START_TOKENS:]])
    unread, past_head, unseen = (
        1 - len(part) / len(whole) for part, whole in ((read, answer), (head, answer), (seen, instruction))
    )
    saved = alone.sum() - read[: len(head)].sum()
    saved_in_reverse = glance.instruction_alone.sum() - glance.instruction.sum()
    # Past the first tokens, one side mostly saves on the words that it shares with the other.
    return np.array(
        [
            (read.mean(), unread, unread * read.mean()),
            (-saved / len(answer), past_head, _shared(answer, instruction, head, instruction) / len(answer)),
            (glance.instruction.mean(), unseen, unseen * glance.instruction.mean()),
            (
                -saved_in_reverse / len(instruction),
                1 - (1 - unseen) * min(1, _START_TOKENS / len(answer)),
                _shared(answer, instruction, head[:_START_TOKENS], seen) / len(instruction),
            ),
        ]
    )


def paired(sketched: np.ndarray, exact: Scores) -> list[list[float]]:
    """A sketch with the true values as its last column."""
    truth = [exact.loss_response, math.log(exact.ifd or 1), exact.loss_instruction, math.log(exact.rifd or 1)]
    return np.column_stack([sketched, np.array(truth, dtype=float)]).tolist()


@dataclass(frozen=True, eq=False)
class Estimator:
    weights: np.ndarray
    errors: dict[str, float]  # the median relative error of IFD and of r-IFD, on the rows that it was fitted to

    @classmethod
    def fit(cls, pairs: Sequence[list[list[float]]], answer_pairs: Sequence[list[float]]) -> "Estimator":
        """The training pass gives the true loss of each answer that it reads, so that has pairs of its own."""
        if not pairs:
            return cls(_USUAL_WEIGHTS, {})
        weights, errors = _USUAL_WEIGHTS.copy(), []
        for quantity, rows in enumerate([np.array(answer_pairs), *np.array(pairs).transpose(1, 0, 2)[1:]]):
            features, gap = rows[:, 1:3], rows[:, 3] - rows[:, 0]
            left = gap - features @ weights[quantity]
            weights[quantity] += np.linalg.solve(features.T @ features + _TRUST_IN_USUAL, features.T @ left)
            # Least squares centres the mean. The charts show that for the answer's loss, and medians for the rest.
            telling = features[:, 0] > 0.3
            if quantity and telling.sum() >= 8:
                weights[quantity, 0] += np.median((gap - features @ weights[quantity])[telling] / features[telling, 0])
            errors.append(float(np.median(np.abs(np.expm1(features @ weights[quantity] - gap)))))
        return cls(weights, {"ifd_error": errors[1], "rifd_error": errors[3]})

    def scores(self, sample: Sample, sketched: np.ndarray) -> Scores:
        answer, log_ifd, instruction, log_rifd = sketched[:, 0] + (sketched[:, 1:] * self.weights).sum(axis=1)
        answer, instruction = np.maximum((answer, instruction), 0)
        return Scores.of(
            sample, [float(each) for each in (answer, answer - log_ifd, instruction, instruction - log_rifd)]
        )


def _shared(answer: Tokens, instruction: Tokens, answer_read: Tokens, instruction_read: Tokens) -> int:
    return len((set(answer) & set(instruction)) - (set(answer_read) & set(instruction_read)))
