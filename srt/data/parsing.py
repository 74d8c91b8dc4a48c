"""The text of a JSON, CSV or TSV file, as rows. A broken row is named, and stays as an empty one."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from srt.console import say
from srt.data.sample import Row
from srt.data.values import JSON

_JSON_ERRORS = (ValueError, RecursionError)
_NEXT_VALUE = re.compile(r"\S")
_WELL_QUOTED = re.compile(r'[^"]*|"(?:[^"]|"")*"')
_MOST_TITLE_LINES = 10

Line = tuple[int, list[str] | None]  # its number, and its values unless it is broken


def json_rows(text: str, path: Path) -> list:
    try:
        documents = list(_documents(text))
    except _JSON_ERRORS as error:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        by_line = {number: _json_line(line) for number, line in lines if line.strip()}
        broken = [number for number, row in by_line.items() if not isinstance(row, dict)]
        if text.lstrip().startswith("[") or len(broken) * 2 > len(by_line):
            raise ValueError(f"{path} is not valid JSON or JSON Lines: {error}.") from None
        _name_broken(path, broken, "aren't JSON objects")
        return list(by_line.values())
    rows = documents[0] if len(documents) == 1 else documents
    if isinstance(rows, dict) and len(rows) == 1 and rows.keys() & {"data", "train"}:
        (rows,) = rows.values()
    rows = rows if isinstance(rows, list) else [rows]
    if odd := [index for index, row in enumerate(rows) if not isinstance(row, dict)]:
        say(f"{path}: {len(odd):,} rows aren't JSON objects (row {odd[0]}, for one), and are unscorable.")
    return rows


def table_rows(text: str, path: Path, known_columns: Collection[str]) -> list[Row]:
    """`known_columns`, in lower case, tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    physical = io.StringIO(text, newline="").readlines()
    skipped = _title_lines(physical, known_columns)
    if any(map(str.strip, physical[:skipped])):
        say(f"{path}: the columns are named on line {skipped + 1}, and what is above it is skipped.")
    lines = (line for line in _lines(physical, skipped, path) if line[1] is None or any(map(str.strip, line[1])))
    header = [name.strip() for name in next(lines, (0, None))[1] or ()]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    rows, broken = [], []
    for number, values in lines:
        if values is None or any(values[len(header) :]):
            broken.append(number)
            values = []
        # Line ends inside a value follow the system that saved the file.
        rows.append({name: value.replace("\r\n", "\n") for name, value in zip(header, values, strict=False) if name})
    if len(broken) * 2 > len(rows):
        raise ValueError(
            f"{path}, line {broken[0]}, doesn't fit the {len(header)} columns that line {skipped + 1} names. "
            "Remove any title above the column names, and quote values that hold the separator or a quotation mark."
        )
    _name_broken(path, broken, "have too many values or a stray quotation mark")
    return rows


def _name_broken(path: Path, lines: list[int], fault: str) -> None:
    if lines:
        say(f"{path}: {len(lines):,} lines {fault} (line {lines[0]}, for one), and are unscorable.")


def _documents(text: str) -> Iterator[object]:
    """JSON values one after another, on a line each or not."""
    position = 0
    while start := _NEXT_VALUE.search(text, position):
        document, position = JSON.raw_decode(text, start.start())
        yield document


def _json_line(line: str) -> object:
    try:
        return JSON.decode(line)
    except _JSON_ERRORS:
        return None


def _separator(line: str) -> str:
    return max(",;\t|", key=line.count)


def _title_lines(physical: list[str], known_columns: Collection[str]) -> int:
    """How many lines come before the header."""
    filled = list(
        islice((number for number, line in enumerate(physical) if line.strip(",;\t| \r\n")), _MOST_TITLE_LINES)
    )
    for number in filled:
        separator = _separator(physical[number])
        known = sum(name.strip(' "\r\n').casefold() in known_columns for name in physical[number].split(separator))
        # One known name could also be a value in the first rows of a table whose own names are unknown.
        is_under_titles = all(separator not in line.strip(f"{separator} \r\n") for line in physical[:number])
        if known > 1 or (known and is_under_titles):
            return number
    return filled[0] if filled else 0


def _lines(physical: list[str], skipped: int, path: Path) -> Iterator[Line]:
    body = physical[skipped:]
    header = body[0] if body else ""
    separator = _separator(header)
    quoting = csv.QUOTE_NONE if separator == "\t" and _is_unquoted(body) else csv.QUOTE_MINIMAL
    is_spaced = f"{separator} " in header
    reader = csv.reader(body, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True)  # type: ignore[arg-type]
    while reader.line_num < len(body):
        number = skipped + reader.line_num + 1
        try:
            yield number, next(reader)
        except csv.Error as error:
            if skipped + reader.line_num > number:  # it has swallowed other lines
                raise ValueError(f"{path}, from line {number}: {error}. Check its quotation marks.") from None
            yield number, None


def _is_unquoted(body: list[str]) -> bool:
    """Many programs write TSV with no quoting. Each line is then a whole row, and quotation marks needn't pair up."""
    grid = [line.rstrip("\r\n").split("\t") for line in body if line.strip()]
    is_even = '"' not in body[0] and all(len(cells) == len(grid[0]) and cells[0] for cells in grid[1:])
    return is_even and not all(_WELL_QUOTED.fullmatch(cell) for cells in grid for cell in cells)
