"""Single values of a row, however a file or a table has stored them."""

import json
from typing import Any

from srt.data.sample import Status, UnusableRow

MAX_DEPTH = 48  # Arrow gives up at 64


class _Decimal(float):
    """A JSON number that remembers how it was written: an answer of 1.50 is not 1.5."""

    written: str

    def __new__(cls, written: str) -> "_Decimal":
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


def _number(written: str) -> float:
    return float(written) if repr(float(written)) == written else _Decimal(written)


JSON = json.JSONDecoder(parse_float=_number)


def as_json(value: object, ensure_ascii: bool = False) -> str:
    """What `json.dumps` gives, but with numbers as they were written."""
    if isinstance(value, dict):
        items = (f"{as_json(str(key), ensure_ascii)}: {as_json(each, ensure_ascii)}" for key, each in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_json(each, ensure_ascii) for each in value) + "]"
    return str(value) if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=ensure_ascii, default=str)


def as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return as_json(value) if isinstance(value, list | dict | bool) else str(value)


def from_cell(value: object) -> Any:
    """A list or an object, which a spreadsheet holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = JSON.decode(value.strip() or "null")
    except (ValueError, RecursionError):
        raise UnusableRow(Status.MALFORMED, "A value that should be JSON isn't.") from None
    if is_too_deep(parsed):
        raise UnusableRow(Status.MALFORMED, f"A value is nested more than {MAX_DEPTH} deep.")
    return parsed


def is_too_deep(value: object, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, list | dict):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not room or any(is_too_deep(each, room - 1) for each in inner if isinstance(each, list | dict))


def objects_in(value: object) -> list[dict[str, Any]]:
    """A list of objects, from that, from a single one or from nothing."""
    found = from_cell(value) or []
    found = found if isinstance(found, list) else [found]
    if not all(isinstance(each, dict) for each in found):
        raise UnusableRow(Status.MALFORMED, "A list that should hold objects holds something else.")
    return found


def is_empty(value: object) -> bool:
    return value.strip() in ("", "[]") if isinstance(value, str) else value is None or value == []


def is_off(value: object) -> bool:
    """Whether a mark says no. A missing mark says nothing."""
    text = as_text(value).strip().casefold()
    return text in ("false", "no") or ("0" in text and not text.strip("0."))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value
