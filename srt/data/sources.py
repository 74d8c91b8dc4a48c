"""Which files a path, a folder or a glob stands for."""

import glob
import re
from pathlib import Path

from srt.console import say

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")

_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def format_of(path: Path) -> str:
    """The suffix that names a file's format, compressed or not."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(source: str | Path) -> list[Path]:
    """Every data file at a local source, in order. A Hub id has none."""
    path = Path(source)
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [each for each in path.rglob("*") if not _is_hidden(each.relative_to(path))]
    else:
        found = list(map(Path, glob.glob(str(source), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    files = (each for each in found if format_of(each) in SUFFIXES and each.name not in _METADATA and each.is_file())
    return sorted(files, key=_numbers_in_order)


def has_configs(folder: Path) -> bool:
    """Whether a data set's card says which files make up each split, which only `datasets` can follow."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"(?s)---\s(?:(?!\n---).)*?\bdata_files:", card.read_bytes()))


def files_of_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    """All the files, unless they are laid out in splits. A name such as `unit_test_writing` makes no layout."""
    names = [file.relative_to(folder) for file in files]
    splits = [_split_mentioned(name) for name in names]
    if not (all(splits) and "train" in splits):
        splits = [_split_named(name) for name in names]
    present = set(filter(None, splits))
    if len(present) < 2:
        return files
    wanted = _SPLITS.get(split, split)
    if wanted not in present:
        raise ValueError(f"The data has no {split!r} split. Pass one of these: {', '.join(sorted(present))}.")
    others = [str(name) for name, each in zip(names, splits, strict=True) if each != wanted]
    listed = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
    say(f"{folder} is laid out in splits. Reading {split!r}, and not {listed}.")
    return [file for file, each in zip(files, splits, strict=True) if each == wanted]


def _is_hidden(name: Path) -> bool:
    return any(part.startswith((".", "__")) for part in name.parts)


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def _split_mentioned(name: Path) -> str | None:
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _SPLITS), None)


def _split_named(name: Path) -> str | None:
    """The split of `train.csv`, `train-00000-of-00002.parquet` or `train/anything.csv`."""
    words = (re.split(r"[-_]?\d|\.", part.lower())[0] for part in name.parts)
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)
