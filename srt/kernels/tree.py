"""Lay many token sequences out as one, with no padding and each shared prefix stored once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from srt.data.sample import Span, Tokens, shared_length

# Matrix libraries compile a kernel for each new shape, so sizes are rounded up to keep the shapes few.
_ROUND_TO = 32
FEW_KEYS = 512


class Query(NamedTuple):
    """Asks for the loss of the tokens in `spans`, each given all the tokens before it."""

    ids: Tokens
    spans: tuple[Span, ...]

    @classmethod
    def of(cls, context: Tokens, target: Tokens) -> "Query":
        return cls(context + target, ((len(context), len(context) + len(target)),))

    @property
    def inputs(self) -> Tokens:
        """The tokens that the model must read. The last scored token is only predicted."""
        return self.ids[: self.spans[-1][1] - 1]

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(start, stop) for start, stop in self.spans])


class Band(NamedTuple):
    """Blocks of one shape, which attend as a batch. A block is a run of tokens, with all that they may attend to."""

    queries: torch.Tensor  # (blocks, tokens)
    keys: torch.Tensor  # (blocks, keys)
    key_counts: torch.Tensor  # (blocks,): the keys after these are filler


@dataclass
class TokenTree:
    """A prefix tree, in the order of its bands. A token sees itself and its ancestors."""

    ids: torch.Tensor
    depth: torch.Tensor
    visited: torch.Tensor  # each token's place in depth-first order
    subtree_end: torch.Tensor  # in that order
    bands: list[Band]
    sources: torch.Tensor  # with `targets`, each distinct prediction to be made
    targets: torch.Tensor
    answers: list[np.ndarray]  # for each query, its predictions

    @classmethod
    def build(cls, queries: Sequence[Query], device: torch.device) -> "TokenTree":
        inputs = [query.inputs for query in queries]
        capacity = sum(map(len, inputs))
        ids, depth = np.zeros((2, capacity + _ROUND_TO), dtype=np.int64)
        subtree_end = np.arange(1, len(ids) + 1)  # filler tokens see only themselves
        path = np.empty(max(map(len, inputs)), dtype=np.int64)
        predictions: list[np.ndarray] = [path] * len(queries)
        size = 0
        previous: Tokens = ()
        for number in sorted(range(len(queries)), key=inputs.__getitem__):
            tokens, positions = inputs[number], queries[number].positions
            shared = shared_length(previous, tokens)
            added = np.arange(size, size + len(tokens) - shared)
            ids[added], depth[added] = tokens[shared:], np.arange(shared, len(tokens))
            path[shared : len(tokens)] = added
            size += len(added)
            subtree_end[path[: len(tokens)]] = size
            predictions[number] = path[positions - 1] << 32 | np.asarray(queries[number].ids)[positions]
            previous = tokens

        size += _filler(size)
        distinct, inverse = np.unique(np.concatenate(predictions), return_inverse=True)
        distinct = np.pad(distinct, (0, _filler(len(distinct))))
        bands = _bands(torch.from_numpy(subtree_end[:size]), device)
        order = torch.cat([band.queries.flatten() for band in bands])
        place = order.argsort()
        for band in bands:  # in place, since a long row's keys are many
            band.queries.copy_(place[band.queries])
            band.keys.copy_(place[band.keys])
        return cls(
            ids=torch.from_numpy(ids).to(device)[order],
            depth=torch.from_numpy(depth).to(device)[order],
            visited=order,
            subtree_end=torch.from_numpy(subtree_end).to(device)[order],
            bands=bands,
            sources=place[torch.from_numpy(distinct >> 32)],
            targets=torch.from_numpy(distinct & 0xFFFFFFFF).to(device),
            answers=np.split(inverse, np.cumsum([len(each) for each in predictions[:-1]], dtype=np.int64)),
        )

    def visible(self, band: Band, window: int | None = None) -> torch.Tensor:
        """(blocks, tokens, keys). In depth-first order, token i sees token j when j <= i < subtree_end[j]."""
        queries, keys = band.queries[..., None], band.keys[:, None]
        is_real = torch.arange(keys.shape[-1], device=keys.device) < band.key_counts[:, None, None]
        visible = (self.visited[keys] <= self.visited[queries]) & (
            self.visited[queries] < self.subtree_end[keys] * is_real
        )
        return visible if window is None else visible & (self.depth[queries] - window < self.depth[keys])


def _filler(size: int) -> int:
    """A small pass is rounded more finely, or filler would be a tenth of it."""
    return -size % (_ROUND_TO if size > 512 else _ROUND_TO // 4)


def _bands(subtree_end: torch.Tensor, device: torch.device) -> list[Band]:
    # A CPU pays for every masked pair, and a GPU for every kernel launch.
    width = 64 if device.type == "cpu" else 1024
    by_shape = defaultdict(list)
    for queries in torch.arange(len(subtree_end)).split(width):
        keys = (subtree_end[: queries[-1] + 1] > queries[0]).nonzero().squeeze(1).int()
        # Ever larger blocks would each need fresh memory, so a long row's come in a few sizes too.
        step = max(_ROUND_TO, 2 ** len(keys).bit_length() // 32)
        filled = torch.nn.functional.pad(keys, (0, -len(keys) % step))
        apart = int(queries[0]) if len(filled) > FEW_KEYS else None  # a batch of large blocks would only cost memory
        by_shape[len(queries), len(filled), apart].append((queries, filled, torch.tensor(len(keys))))
    return [
        Band(*(torch.stack(part).to(device) for part in zip(*by_shape.pop(shape), strict=True)))
        for shape in list(by_shape)
    ]
