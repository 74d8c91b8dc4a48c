"""What this machine's hardware can do."""

import torch


def cpu_has_bf16() -> bool:
    """Where half precision is emulated, a matrix product takes about seven times as long as in fp32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
