"""Attention over a token tree, plugged into any model through the attention interface of transformers."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from srt.kernels.tree import FEW_KEYS, TokenTree

IMPLEMENTATION = "srt_tree"

_MOST_KEYS_KEPT = 2048

# cuDNN builds a plan for each new shape, and our shapes never repeat.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Layout:
    """What every layer of one pass shares. Not a dataclass, since FSDP2 would hand each layer a copy of one."""

    def __init__(self, tree: TokenTree) -> None:
        self.tree = tree
        self.layers_served = 0
        self._biases: dict[tuple, torch.Tensor] = {}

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
    **others: object,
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
    for q, k, v, bias in zip(queries, keys, values, srt_layout.biases(sliding_window, value), strict=True):
        if softcap is None and (is_fused_faster or (saves_memory and k.shape[1] > FEW_KEYS)):
            output = _fused(q, k, v, bias, scaling, dropout)
        else:
            output = _in_two_products(q, k, v, bias, scaling, dropout, softcap)
        outputs.append(output.reshape(len(bias), query.shape[1], q.shape[2], -1).transpose(1, 2))
    return torch.cat([each.flatten(0, 1) for each in outputs])[None], None


def _fused(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, scaling: float, dropout: float
) -> torch.Tensor:
    k, v = (states[:, None].expand(-1, q.shape[1], -1, -1) for states in (k, v))
    mask = bias.expand(-1, len(q) // len(bias), -1, -1, -1).flatten(0, 1)
    with sdpa_kernel(_BACKENDS):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)


def _in_two_products(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor,
    scaling: float,
    dropout: float,
    softcap: float | None,
) -> torch.Tensor:
    scores = torch.baddbmm(q.new_empty(()), q.flatten(1, 2), k.mT, beta=0, alpha=scaling / (softcap or 1))
    if softcap:
        scores = scores.tanh() * softcap
    by_block = scores.view(len(bias), -1, 1, *bias.shape[-2:])
    if scores.requires_grad:
        scores = (by_block + bias).softmax(-1).view_as(scores)
    else:  # in place, the scores stay in the processor's cache
        torch.softmax(by_block.add_(bias), -1, out=by_block)
    return torch.bmm(torch.nn.functional.dropout(scores, dropout).to(v.dtype), v)


def _by_band(states: torch.Tensor, places: list[torch.Tensor]) -> list[torch.Tensor]:
    """From (tokens, heads, ..., size) to each band's (blocks * heads, ..., tokens, size)."""
    parts = zip(states.split([each.numel() for each in places]), places, strict=True)
    return [part.view(*each.shape, *part.shape[1:]).movedim(1, -2).flatten(0, 1) for part, each in parts]


AttentionInterface.register(IMPLEMENTATION, tree_attention)
