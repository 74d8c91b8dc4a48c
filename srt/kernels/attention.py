"""Attention over a token tree, plugged into any model through the attention interface of transformers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from srt.kernels.tree import FEW_KEYS, TokenTree

IMPLEMENTATION = "srt_tree"

# cuDNN builds a plan for each new shape, and our shapes never repeat.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Layout:
    """What every layer of one pass shares."""

    tree: TokenTree
    layers_served: int = 0
    _biases: dict[tuple, list[torch.Tensor]] = field(default_factory=dict)

    def biases(self, window: int | None, like: torch.Tensor) -> list[torch.Tensor]:
        key = (window, like.dtype, like.device)
        if key not in self._biases:
            self._biases[key] = []
            depth = self.tree.depth
            for queries, keys, visible in self.tree.bands:
                if window is not None:
                    visible = visible & (depth[queries][..., None] - depth[keys][:, None] < window)
                self._biases[key].append(torch.where(visible, 0.0, -torch.inf).to(like)[:, None, None])
        return self._biases[key]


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

    # One gather and one split for all bands: slicing each would allocate a whole gradient for each.
    bands = srt_layout.tree.bands
    wanted = torch.cat([band.keys.flatten() for band in bands]).to(key.device)
    queries = _by_band(query[0].transpose(0, 1).unflatten(1, (-1, groups)), [band.queries for band in bands])
    keys, values = (
        _by_band(states[0].transpose(0, 1).index_select(0, wanted), [band.keys for band in bands])
        for states in (key, value)
    )
    # In half precision, a CPU's fused kernel is slower than two products, but over long rows it saves training memory.
    is_fused_faster = value.device.type != "cpu" or value.dtype == torch.float32
    outputs = []
    with sdpa_kernel(_BACKENDS):
        for q, k, v, bias in zip(queries, keys, values, srt_layout.biases(sliding_window, value), strict=True):
            shape = (len(bias), key.shape[1], groups, *bias.shape[-2:])  # blocks, key heads, groups, tokens, keys
            if softcap is None and (is_fused_faster or (torch.is_grad_enabled() and k.shape[1] > FEW_KEYS)):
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
