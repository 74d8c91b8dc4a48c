"""Which rows are alike, by the wording of their instructions. It needs no model and no word list."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

from srt.data.sample import Tokens

MIXED = 0  # the kind of every row that belongs to no recognisable task or language
_EDGE_TOKENS = 48  # a task is stated before its input or after it
_MOST_FEATURES = 2048
_MOST_KINDS = 24
_ALIKE = 0.45  # cosine


class Neighbours:
    """Built on a fixed sample of the pool, so that a row's kind is the same on every rank and after a resume."""

    def __init__(self, instructions: Sequence[Tokens]) -> None:
        self._least_rows = max(4, len(instructions) // 64)
        counts = Counter(feature for each in instructions for feature in _features(each))
        shared = [
            (feature, count) for feature, count in counts.most_common(_MOST_FEATURES) if count >= self._least_rows
        ]
        self._columns = {feature: column for column, (feature, _) in enumerate(shared)}
        self._rarity = np.log([(len(instructions) + 1) / count for _, count in shared], dtype=np.float32)
        self._rows = np.array([self._vector(each) for each in instructions]).reshape(len(instructions), len(shared))
        self._centres = self._find_centres()

    def nearest(self, instruction: Tokens, count: int) -> list[tuple[int, float]]:
        """The places of the sample's most similar rows, each with its similarity."""
        similarity = self._rows @ self._vector(instruction)
        return [(int(place), float(similarity[place])) for place in np.argsort(-similarity, kind="stable")[:count]]

    def kind(self, instruction: Tokens) -> int:
        return int(np.argmax([_ALIKE, *(self._centres @ self._vector(instruction))]))

    def _vector(self, instruction: Tokens) -> np.ndarray:
        vector = np.zeros_like(self._rarity)
        columns = [self._columns[feature] for feature in _features(instruction) if feature in self._columns]
        vector[columns] = self._rarity[columns]
        return _unit(vector)

    def _find_centres(self) -> np.ndarray:
        """The densest group of rows is a kind, then the densest of the rest, and so on."""
        alike = self._rows @ self._rows.T > _ALIKE
        free, centres = np.ones(len(alike), dtype=bool), self._rows[:0]
        while free.any() and len(centres) < _MOST_KINDS:
            members = alike[np.argmax(alike[:, free].sum(axis=1) * free)] & free
            if members.sum() < 2 * self._least_rows:
                break
            centres = np.vstack([centres, _unit(self._rows[members].mean(axis=0))])
            free &= ~members & (self._rows @ centres[-1] <= _ALIKE)
        return centres


def _features(instruction: Tokens) -> dict[Hashable, None]:
    edges = instruction[:_EDGE_TOKENS] + instruction[_EDGE_TOKENS:][-_EDGE_TOKENS:]
    return dict.fromkeys([*edges, *pairwise(edges)])


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
