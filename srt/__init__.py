"""Curate instruction data while a model trains on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from srt.callback import SRTCallback
    from srt.config import SRTConfig
    from srt.curation.health import NothingToLearnError
    from srt.curation.offline import score
    from srt.data.sample import Sample
    from srt.reflection.prompts import Prompts
    from srt.reflection.protocol import Request, Rewrite
    from srt.selection.decision import Candidate, Policy
    from srt.trainer import SRTTrainer

__all__ = [
    "Candidate",
    "NothingToLearnError",
    "Policy",
    "Prompts",
    "Request",
    "Rewrite",
    "SRTCallback",
    "SRTConfig",
    "SRTTrainer",
    "Sample",
    "score",
]

# Imported on first use, so that `srt --help` does not wait for torch.
_MODULES = {
    "SRTTrainer": "srt.trainer",
    "SRTCallback": "srt.callback",
    "SRTConfig": "srt.config",
    "score": "srt.curation.offline",
    "Sample": "srt.data.sample",
    "Candidate": "srt.selection.decision",
    "Policy": "srt.selection.decision",
    "Request": "srt.reflection.protocol",
    "Rewrite": "srt.reflection.protocol",
    "Prompts": "srt.reflection.prompts",
    "NothingToLearnError": "srt.curation.health",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'srt' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
