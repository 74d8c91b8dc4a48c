"""A count for each row, in one byte."""

import base64
import zlib

import numpy as np


class Tally:
    def __init__(self, saved: str = "") -> None:
        self._counts = bytearray(zlib.decompress(base64.b64decode(saved)) if saved else b"")

    def __getitem__(self, index: int) -> int:
        return self._counts[index] if index < len(self._counts) else 0

    def __setitem__(self, index: int, count: int) -> None:
        self._counts.extend(bytes(max(0, index + 1 - len(self._counts))))
        self._counts[index] = min(255, count)

    def add(self, index: int) -> None:
        self[index] += 1

    def counted(self) -> np.ndarray:
        """The rows whose count isn't zero."""
        return np.flatnonzero(np.array(self._counts, dtype=np.uint8))

    def saved(self) -> str:
        return base64.b64encode(zlib.compress(self._counts)).decode()
