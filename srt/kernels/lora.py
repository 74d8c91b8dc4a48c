"""A LoRA layer in two matrix products, without the copies, casts and scaling passes of the general one."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear

from srt.patching import replaced


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def _is_plain(layer: LoraLayer) -> bool:
    if type(layer).__name__ not in ("Linear", "Linear4bit") or "forward" in vars(layer):
        return False
    if layer.merged or layer.disable_adapters or layer.lora_variant or len(layer.active_adapters) != 1:
        return False
    (adapter,) = layer.active_adapters
    return adapter in layer.lora_B and layer.lora_B[adapter].bias is None


def _forward(
    base: torch.nn.Module, dropout: torch.nn.Module, down: torch.Tensor, up: torch.Tensor, scale: float, x: torch.Tensor
) -> torch.Tensor:
    rows = x.flatten(0, -2)
    result = base(rows)
    if torch.is_grad_enabled() and compute_dtype(down) != result.dtype:
        # Training asks for the adapter in a higher precision than the layer's.
        update = linear(linear(dropout(rows.to(down.dtype)), down), up)
        result = torch.add(result, update, alpha=scale).to(result.dtype)
    else:
        rows = dropout(rows) if dropout.training else rows
        low_rank = linear(rows.to(result.dtype), down.to(result.dtype)).to(result.dtype)
        result.addmm_(low_rank, up.to(result.dtype).T, alpha=scale)
    return result.view(*x.shape[:-1], -1)


def lora_layers(model: torch.nn.Module) -> list[LoraLayer]:
    return [layer for layer in model.modules() if isinstance(layer, LoraLayer)]


@contextmanager
def fused_lora(layers: Iterable[LoraLayer]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in filter(_is_plain, layers):
            (name,) = layer.active_adapters
            down, up = (cast(torch.Tensor, each[name].weight) for each in (layer.lora_A, layer.lora_B))
            forward = partial(_forward, layer.base_layer, layer.lora_dropout[name], down, up, layer.scaling[name])
            stack.enter_context(replaced(layer, forward=forward))
        yield
