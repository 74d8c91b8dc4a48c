"""Curate instruction data while a model trains on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from srt.callback import SRTCallback
    from srt.config import SRTConfig
    from srt.reflection.prompts import Prompts
    from srt.reflection.protocol import Request, Rewrite
    from srt.scoring.dataset import score
    from srt.selection.decision import Candidate, Policy
    from srt.trainer import SRTTrainer

__all__ = ["Candidate", "Policy", "Prompts", "Request", "Rewrite", "SRTCallback", "SRTConfig", "SRTTrainer", "score"]

# Imported on first use, so that `srt --help` does not wait for torch.
_MODULES = {
    "Candidate": "srt.selection.decision",
    "Policy": "srt.selection.decision",
    "Prompts": "srt.reflection.prompts",
    "Request": "srt.reflection.protocol",
    "Rewrite": "srt.reflection.protocol",
    "SRTCallback": "srt.callback",
    "SRTConfig": "srt.config",
    "SRTTrainer": "srt.trainer",
    "score": "srt.scoring.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'srt' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
