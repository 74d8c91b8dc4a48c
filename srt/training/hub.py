"""Keeping sample text off the Hub. The trainer uploads nearly all of `output_dir`, and has no setting to exclude."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import transformers.trainer

from srt.patching import replaced
from srt.reporting.folder import FOLDER

_PRIVATE = [pattern for folder in (FOLDER, "wandb") for pattern in (f"{folder}/*", f"*/{folder}/*")]


class _DiscreetApi:
    def __init__(self, api: Any) -> None:
        self._api = api

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    def upload_folder(self, *, ignore_patterns: list[str] | None = None, **settings: Any) -> Any:
        return self._api.upload_folder(ignore_patterns=[*(ignore_patterns or []), *_PRIVATE], **settings)


def keep_samples_private(trainer: Any) -> None:
    def discreet(push: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(push)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            make_api = transformers.trainer.hf_api
            with replaced(transformers.trainer, hf_api=lambda: _DiscreetApi(make_api())):
                return push(*args, **kwargs)

        return wrapper

    trainer.push_to_hub = discreet(trainer.push_to_hub)
    trainer._push_from_checkpoint = discreet(trainer._push_from_checkpoint)
