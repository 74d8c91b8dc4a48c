"""A run's curated data set, or the rows that it left out."""

from pathlib import Path
from typing import Any

from srt.data.files import SUFFIXES, check_output, write_rows
from srt.data.sample import Row
from srt.reporting.folder import LOGS, RunFolder

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def export(run: Path, output: Path | None, rejected: bool, prefix: str) -> tuple[Path, int]:
    """A row is curated if it was ever kept. Where a rewrite of it was accepted, the latest takes its place."""
    folder = RunFolder.find(run)
    source = folder.description()["source"]
    suffix = Path(source).suffix if source and source.lower().endswith(SUFFIXES) else ".jsonl"
    output = output or folder.path / f"{'rejected' if rejected else 'curated'}{suffix}"
    check_output(output, source, *map(folder.log, LOGS))

    kept, rejections = set(), {}
    for decision in folder.read("decisions"):
        if decision["decision"] == "kept" and decision["origin"] == "original":
            kept.add(decision["index"])
        elif decision["origin"] == "original":
            rejections[decision["index"]] = {name: decision[name] for name in ("reason", "status", "ifd", "rifd")}
    rewrites = {each["index"]: each["row"] for each in folder.read("rewrites") if each["row"]}

    rows = []
    for index, row in sorted({each["index"]: each["row"] for each in folder.read("rows")}.items()):
        if rejected and index in rejections and index not in kept:
            rows.append(_noted(row, prefix, index=index, **rejections[index], rewritten=index in rewrites))
        elif not rejected and (index in kept or index in rewrites):
            origin = "rewrite" if index in rewrites else "original"
            rows.append(_noted(rewrites.get(index, row), prefix, index=index, origin=origin))
    if rejected and output.suffix.lower() in (".csv", ".tsv"):  # this file is for reading in a spreadsheet
        rows = [{column: _inert(value) for column, value in row.items()} for row in rows]
    write_rows(rows, output)
    return output, len(rows)


def _noted(row: Row, prefix: str, **notes: Any) -> Row:
    if clashes := [prefix + name for name in notes if prefix + name in row]:
        raise ValueError(f"The data already has the columns {clashes}. Choose another --column_prefix.")
    return row | {prefix + name: value for name, value in notes.items()}


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
