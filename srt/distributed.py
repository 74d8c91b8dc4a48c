"""The few collectives we need. Every rank must make the same calls in the same order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from accelerate.utils import broadcast_object_list, gather_object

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
        return [value] if self.count == 1 else gather_object([value])

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the main rank and give every rank its result. If it fails, every rank fails."""
        if self.count == 1:
            return compute()
        try:
            result = compute() if self.is_main else None
        except Exception as error:
            broadcast_object_list([None, f"{type(error).__name__}: {error}"])
            raise
        shared, failure = broadcast_object_list([result, None])
        if failure:
            raise RuntimeError(f"The main process failed with {failure}")
        return shared
