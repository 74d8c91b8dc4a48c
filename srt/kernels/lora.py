"""A LoRA layer in two matrix products, without the copies, casts and scaling passes of the general one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from srt.patching import replaced


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def _is_plain(layer: Any) -> bool:
    if type(layer).__name__ not in ("Linear", "Linear4bit") or "forward" in vars(layer):
        return False
    if layer.merged or layer.disable_adapters or layer.lora_variant or len(layer.active_adapters) != 1:
        return False
    (adapter,) = layer.active_adapters
    return adapter in layer.lora_B and layer.lora_B[adapter].bias is None


def _forward(layer: Any, adapter: str, x: torch.Tensor) -> torch.Tensor:
    down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    rows = x.flatten(0, -2)
    result = layer.base_layer(rows)
    if torch.is_grad_enabled() and compute_dtype(down) != result.dtype:
        # Training asks for the adapter in a higher precision than the layer's.
        update = layer.lora_dropout[adapter](rows.to(down.dtype)) @ down.T @ up.T
        result = torch.add(result, update, alpha=layer.scaling[adapter]).to(result.dtype)
    else:
        low_rank = (layer.lora_dropout[adapter](rows.to(result.dtype)) @ down.T.to(result.dtype)).to(result.dtype)
        result.addmm_(low_rank, up.T.to(result.dtype), alpha=layer.scaling[adapter])
    return result.unflatten(0, x.shape[:-1])


@contextmanager
def fused_lora(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, LoraLayer) and _is_plain(layer):
                stack.enter_context(replaced(layer, forward=partial(_forward, layer, layer.active_adapters[0])))
        yield
