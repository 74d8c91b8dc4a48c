"""A command's output, which takes the place of a file only if the same command wrote that file."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_ASSETS_CACHE

from srt.data.files import write_rows
from srt.data.sample import Row
from srt.digest import digest


@dataclass(frozen=True)
class Output:
    """Made before the work is done, so that it fails then. `author` names the command and what it works on."""

    path: Path
    author: tuple[str, ...]
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._check()

    def write(self, rows: Sequence[Row]) -> None:
        write_rows(rows, self.path)
        self.sign()

    def sign(self) -> None:
        """Note that the file, as it now is, is this command's own."""
        with suppress(OSError):  # with no receipt, the next run only asks for --overwrite
            self._receipt.parent.mkdir(parents=True, exist_ok=True)
            self._receipt.write_text(self._signature())

    def _check(self) -> None:
        if self.path.is_dir():
            raise ValueError(f"The output, {self.path}, is a folder. Name a file.")
        if self.overwrite or not self.path.exists() or not self.path.stat().st_size:
            return
        if not (self._receipt.exists() and self._receipt.read_text() == self._signature()):
            raise FileExistsError(
                f"{self.path} exists, and isn't as this command left it. Choose another name, or pass --overwrite."
            )

    @property
    def _receipt(self) -> Path:
        """It is kept in the cache, so that nothing is left among the user's files."""
        return Path(HF_ASSETS_CACHE, "srt", "outputs", digest([self.path.resolve()]))

    def _signature(self) -> str:
        with self.path.open("rb") as file:
            return digest([self.author, hashlib.file_digest(file, "sha256").hexdigest()])
