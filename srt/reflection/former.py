"""A conversation as release 0.1.0 read it. The replies that it stored are keyed by that reading, to the byte."""

import json
from contextlib import suppress
from typing import cast

from srt.data.sample import Message
from srt.data.values import as_text
from srt.reflection.protocol import Request

_COLUMNS = (("prompt", "completion"), ("messages",), ("conversations",), ("conversation",))
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant")


def former_messages(request: Request) -> list[Message]:
    cells = {column.strip().casefold(): cell for column, cell in request.row.items()}
    for columns in _COLUMNS:
        with suppress(KeyError, ValueError, TypeError, AttributeError):  # these columns don't hold its turns
            return [_message(turn) for column in columns for turn in _turns(cells[column])] or request.messages
    return request.messages  # an instruction and its answer are read as they were


def _turns(cell: str | list[dict[str, object]]) -> list[dict[str, object]]:
    return json.loads(cell) if isinstance(cell, str) else cell


def _message(turn: dict[str, object]) -> Message:
    fields = {_KEYS.get(key.lower(), key.lower()): value for key, value in turn.items() if value is not None}
    role, content = as_text(fields["role"]).lower(), fields.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(as_text(part.get("text")) for part in content)
    return cast(Message, fields | {"role": _ROLES.get(role, role), "content": as_text(content)})
