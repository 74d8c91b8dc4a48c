"""Attention over a token tree, plugged into any model through the attention interface of transformers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from srt.kernels.tree import FEW_KEYS, TokenTree

IMPLEMENTATION = "srt_tree"

_MOST_KEYS_KEPT = 2048

# cuDNN builds a plan for each new shape, and our shapes never repeat.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Layout:
    """What every layer of one pass shares."""

    tree: TokenTree
    layers_served: int = 0
    _biases: dict[tuple, torch.Tensor] = field(default_factory=dict)

    def biases(self, window: int | None, like: torch.Tensor) -> Iterator[torch.Tensor]:
        for number, band in enumerate(self.tree.bands):
            key = (number, window, like.dtype, like.device)
            if (bias := self._biases.get(key)) is None:
                visible = self.tree.visible(band, window).to(like.device)
                bias = like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0.0)[:, None, None]
            if not self.is_frugal:
                self._biases[key] = bias
            yield bias

    def gathered(self, states: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each band's keys or values, from those of all tokens."""
        places = [band.keys for band in self.tree.bands]
        # One gather and one split for all bands: gathering for each would allocate a whole gradient for each.
        for group in [[each] for each in places] if self.is_frugal else [places]:
            wanted = torch.cat([each.flatten() for each in group]).to(states.device)
            yield from _by_band(states.index_select(0, wanted), group)

    @property
    def is_frugal(self) -> bool:
        """Masks and gathered keys grow with the square of a row's length. Only a backward pass needs all at once."""
        return not torch.is_grad_enabled() and self._longest > _MOST_KEYS_KEPT

    @cached_property
    def _longest(self) -> int:
        return max(band.keys.shape[1] for band in self.tree.bands)


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    srt_layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(others.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("attention with a bias of its own")
    srt_layout.layers_served += 1
    groups = query.shape[1] // key.shape[1]
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)

    places = [band.queries for band in srt_layout.tree.bands]
    queries = _by_band(query[0].transpose(0, 1).unflatten(1, (-1, groups)), places)
    keys, values = (srt_layout.gathered(states[0].transpose(0, 1)) for states in (key, value))
    # In half precision, a CPU's fused kernel is slower than two products, but over long rows it saves memory.
    is_fused_faster = value.device.type != "cpu" or value.dtype == torch.float32
    saves_memory = torch.is_grad_enabled() or srt_layout.is_frugal
    outputs = []
    with sdpa_kernel(_BACKENDS):
        for q, k, v, bias in zip(queries, keys, values, srt_layout.biases(sliding_window, value), strict=True):
            shape = (len(bias), key.shape[1], groups, *bias.shape[-2:])  # blocks, key heads, groups, tokens, keys
            if softcap is None and (is_fused_faster or (saves_memory and k.shape[1] > FEW_KEYS)):
                k, v = (states[:, None].expand(-1, groups, -1, -1) for states in (k, v))
                mask = bias.expand(-1, shape[1], -1, -1, -1).flatten(0, 1)
                output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)
            else:
                scores = torch.bmm(q.flatten(1, 2) * scaling, k.mT)
                if softcap is not None:
                    scores = torch.tanh(scores / softcap) * softcap
                weights = torch.nn.functional.dropout((scores.view(shape) + bias).softmax(-1), dropout).to(v.dtype)
                output = torch.bmm(weights.view(scores.shape), v)
            outputs.append(output.reshape(*shape[:-1], -1).movedim(3, 1).flatten(0, 1))
    return torch.cat(outputs).flatten(1, 2)[None], None


def _by_band(states: torch.Tensor, places: list[torch.Tensor]) -> list[torch.Tensor]:
    """From (tokens, heads, ..., size) to each band's (blocks * heads, ..., tokens, size)."""
    parts = zip(states.split([each.numel() for each in places]), places, strict=True)
    return [part.unflatten(0, each.shape).movedim(1, -2).flatten(0, 1) for part, each in parts]


AttentionInterface.register(IMPLEMENTATION, tree_attention)
