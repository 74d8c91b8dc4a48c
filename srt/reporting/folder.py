"""The `curation` folder of a run: its logs, and how they survive restarts."""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from srt.data.snapshot import SNAPSHOT

FOLDER = "curation"
FORMAT_VERSION = 2
LOGS = ("decisions", "steps", "rewrites", "rows")
_DESCRIPTION = "run.json"
COMPARISON = "comparison.json"
BASELINE = "baseline"  # the folder, beside ours, of the run that this one is compared with
_ROW_START = re.compile(rb'\{"index": (\d+),')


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


@dataclass(frozen=True)
class Lineage:
    """The attempts that have led to a state of a run: the first, then each resume, with the step it went on from."""

    attempts: tuple[tuple[str, int], ...]

    @classmethod
    def new(cls) -> Self:
        return cls(()).resumed(0)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        """From a run's description or a checkpoint's state. Version 1 had one id for all attempts."""
        return cls(tuple((name, step) for name, step in stored.get("attempts") or [(stored["run"], 0)]))

    @property
    def run(self) -> str:
        return self.attempts[0][0]

    @property
    def attempt(self) -> str:
        return self.attempts[-1][0]

    def resumed(self, step: int) -> Self:
        return type(self)((*self.attempts, (f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}", step)))

    def holds(self, earlier: "Lineage", step: int) -> bool:
        """Whether this line has come through `step` of an earlier one, and has not since gone back before it."""
        shared, since = self.attempts[: len(earlier.attempts)], self.attempts[len(earlier.attempts) :]
        return shared == earlier.attempts and all(start >= step for _, start in since)

    def entries(self) -> dict[str, Any]:
        return {"run": self.run, "attempts": self.attempts}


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

    def describe(self, description: dict[str, Any]) -> None:
        for name in LOGS:
            self.log(name).touch()
        write_json(self.path / _DESCRIPTION, description | {"format_version": FORMAT_VERSION})

    def archive(self, keep: bool = False) -> None:
        """Move the logs to `earlier/`, or copy them there."""
        self.path.mkdir(parents=True, exist_ok=True)
        files = (*map(self.log, LOGS), *(self.path / name for name in (SNAPSHOT, COMPARISON, _DESCRIPTION)))
        present, description = [path for path in files if path.exists()], self.description()
        if not present:
            return
        name = Lineage.of(description).attempt if description else f"unknown-{present[0].stat().st_mtime_ns}"
        (self.path / "earlier" / name).mkdir(parents=True, exist_ok=True)
        for path in present:
            (shutil.copyfile if keep else shutil.move)(path, self.path / "earlier" / name / path.name)

    def rewind(self, lineage: Lineage, step: int, sizes: dict[str, int], home: "RunFolder", keep_copy: bool) -> bool:
        """Put the logs back as they were at a checkpoint, which lies beside `home`. False if they can't be found."""
        places = [each for folder in (self, home) for each in (folder, *map(RunFolder, folder.path.glob("earlier/*")))]
        source = next((each for each in places if each._has_logs_of(lineage, step, sizes)), None)
        if source is not self or keep_copy:
            self.archive(keep=source is self)
        if not self.teacher_cache.exists():
            for path in home.path.glob(f"{home.teacher_cache.name}*"):
                shutil.copyfile(path, self.path / path.name)
        if source is None:
            return False
        for name in LOGS:
            if source is not self:
                shutil.copyfile(source.log(name), self.log(name))
            os.truncate(self.log(name), sizes[name])
        return True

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

    def rows_at(self, indices: Container[int]) -> Iterator[dict[str, Any]]:
        """Some records of the log of rows, without the time that parsing the others would take."""
        with self.log("rows").open("rb") as file:
            for line in file:
                if (start := _ROW_START.match(line)) and int(start[1]) in indices and line.endswith(b"\n"):
                    yield json.loads(line)

    def _has_logs_of(self, lineage: Lineage, step: int, sizes: dict[str, int]) -> bool:
        description = self.description()
        is_long_enough = all(self.log(name).exists() and self.log(name).stat().st_size >= sizes[name] for name in LOGS)
        return bool(description) and is_long_enough and Lineage.of(description).holds(lineage, step)
