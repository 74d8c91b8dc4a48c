"""The few collectives we need. Every rank must make the same calls in the same order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The processes that share a job. The default is this process alone."""

    index: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the main rank and give every rank its result. If it fails, every rank fails."""
        if self.count == 1:
            return compute()
        message: list[Any] = [None, None]
        if self.is_main:
            try:
                message[0] = compute()
            except Exception as error:
                dist.broadcast_object_list([None, f"{type(error).__name__}: {error}"], src=0)
                raise
        dist.broadcast_object_list(message, src=0)
        result, failure = message
        if failure:
            raise RuntimeError(f"The main process failed with {failure}")
        return result
