"""The `curation` folder of a run: its logs, and how they survive restarts."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

FOLDER = "curation"
FORMAT_VERSION = 1
LOGS = ("decisions", "steps", "rewrites", "rows")
_DESCRIPTION = "run.json"


def write_json(path: Path, value: Any) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("w") as file:
        json.dump(value, file, allow_nan=False)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read_versioned(path: Path, known: int) -> dict[str, Any]:
    content = json.loads(path.read_text())
    if content["format_version"] > known:
        raise ValueError(f"{path} was written by a newer srt (format {content['format_version']}). Upgrade srt.")
    return content


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.teacher_cache = path / "teacher.sqlite"

    @classmethod
    def of(cls, output_dir: str | Path) -> "RunFolder":
        return cls(Path(output_dir, FOLDER))

    @classmethod
    def find(cls, run: Path) -> "RunFolder":
        """The folder that a user means: a run's `output_dir`, or the folder of its logs."""
        for path in (run / FOLDER, run):
            if (path / _DESCRIPTION).exists():
                return cls(path)
        raise FileNotFoundError(f"{run} holds no curated run: there is no {FOLDER}/{_DESCRIPTION} in it.")

    def description(self) -> dict[str, Any]:
        path = self.path / _DESCRIPTION
        return read_versioned(path, FORMAT_VERSION) if path.exists() else {}

    def log(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    def begin(self, description: dict[str, Any], sizes: dict[str, int], elsewhere: "RunFolder | None" = None) -> None:
        """Make this the folder of the described run, with each log cut back to its size at the checkpoint.

        Another run's logs move to `earlier/`. The run's own are fetched from there, or from `elsewhere`.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        if self.description().get("run") != description["run"]:
            self._archive()
            for folder in filter(None, (self, elsewhere)):
                for source in (folder, RunFolder(folder.path / "earlier" / description["run"])):
                    if source.description().get("run") == description["run"]:
                        self._copy_from(source, folder)
        for name in LOGS:
            with self.log(name).open("ab") as file:
                file.truncate(min(file.tell(), sizes.get(name, 0)))
        write_json(self.path / _DESCRIPTION, {"format_version": FORMAT_VERSION, **description})

    def append(self, name: str, records: Iterable[dict[str, Any]], strict: bool = True) -> None:
        lines = "".join(json.dumps(record, allow_nan=not strict, default=str) + "\n" for record in records)
        try:
            with self.log(name).open("a") as file:
                file.write(lines)
        except OSError as error:
            raise OSError(
                error.errno, f"Can't write {self.log(name)}: {error.strerror}. Fix that, and resume."
            ) from None

    def sync(self) -> dict[str, int]:
        """Put the logs on disk, and return their sizes."""
        sizes = {}
        for name in LOGS:
            with self.log(name).open("ab") as file:
                os.fsync(file.fileno())
                sizes[name] = file.tell()
        return sizes

    def read(self, name: str) -> Iterator[dict[str, Any]]:
        """A log's records, but for a last line that is still being written."""
        with self.log(name).open() as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))

    def _archive(self) -> None:
        present = [path for path in (*map(self.log, LOGS), self.path / _DESCRIPTION) if path.exists()]
        if not any(path.stat().st_size for path in present):
            return
        name = self.description().get("run") or f"unknown-{present[0].stat().st_mtime_ns}"
        (self.path / "earlier" / name).mkdir(parents=True, exist_ok=True)
        for path in present:
            path.replace(self.path / "earlier" / name / path.name)

    def _copy_from(self, source: "RunFolder", home: "RunFolder") -> None:
        for name in LOGS:
            shutil.copyfile(source.log(name), self.log(name))
        if not self.teacher_cache.exists():
            for path in home.path.glob(f"{home.teacher_cache.name}*"):
                shutil.copyfile(path, self.path / path.name)
