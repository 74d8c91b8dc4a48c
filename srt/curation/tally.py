"""A count for each row, in one byte."""

import base64
import zlib


class Tally:
    def __init__(self, saved: str = "") -> None:
        self._counts = bytearray(zlib.decompress(base64.b64decode(saved)) if saved else b"")

    def __getitem__(self, index: int) -> int:
        return self._counts[index] if index < len(self._counts) else 0

    def add(self, index: int) -> None:
        self._counts.extend(bytes(max(0, index + 1 - len(self._counts))))
        self._counts[index] = min(255, self._counts[index] + 1)

    def saved(self) -> str:
        return base64.b64encode(zlib.compress(self._counts)).decode()
