"""Keeping sample text off the Hub. The trainer uploads nearly all of `output_dir`."""

from contextlib import AbstractContextManager
from typing import Any

from huggingface_hub import HfApi

from srt.reporting.folder import FOLDER
from srt.upstream import uploading_through

_PRIVATE = [pattern for folder in (FOLDER, "wandb") for pattern in (f"{folder}/*", f"*/{folder}/*")]


class _DiscreetApi:
    def __init__(self, api: HfApi) -> None:
        self._api = api

    def __getattr__(self, name: str) -> object:
        return getattr(self._api, name)

    def upload_folder(self, *, ignore_patterns: list[str] | None = None, **settings: Any) -> object:
        return self._api.upload_folder(ignore_patterns=[*(ignore_patterns or []), *_PRIVATE], **settings)


def keeping_samples_private() -> AbstractContextManager[None]:
    return uploading_through(_DiscreetApi)
