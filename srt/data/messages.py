"""Turns and tools as OpenAI, ShareGPT, Anthropic and Bedrock write them, read into the one form that templates know."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

from srt.data.sample import Message, Status, UnusableRow, is_blank, is_trained
from srt.data.values import as_text, from_cell, is_off, objects_in

Turn = dict[str, Any]  # as the user wrote it

_CALLING_ROLES = ("function_call", "tool_call", "tool_calls", "function-call")
_ROLES = {
    alias: role
    for role, aliases in {
        "system": ("developer",),
        "user": ("human", "prompter"),
        "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard", *_CALLING_ROLES),
        "tool": ("function", "observation", "ipython", "tool_response", "tool_result", "function_response"),
    }.items()
    for alias in aliases
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEXT_KEYS = ("text", "value", "content", "refusal", "json")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
_TRAIN_MARKS = ("weight", "train", "trained", "training", "trainable", "loss", "loss_mask", "loss_weight")
_SKIP_MARKS = ("mask", "masked")
_READ_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_TRAIN_MARKS, *_SKIP_MARKS}

# A part says what it is in `type`, or by the name of its one key.
_CALL_PARTS = ("tool_use", "tool_call", "toolUse", "functionCall")
_RESULT_PARTS = ("tool_result", "toolResult", "functionResponse")
_REASONING_PARTS = ("thinking", "reasoning", "reasoningContent")
_TEXT_PARTS = ("input_text", "output_text", *_TEXT_KEYS)
_SILENT_PARTS = ("redacted_thinking", "cachePoint")


def read_turns(turns: Iterable[Turn], system: object = None) -> list[Message]:
    """A conversation. `system` is a system prompt that the row keeps apart from its turns."""
    prompt = text_in(system)
    messages: list[Message] = [{"role": "system", "content": prompt}] if prompt.strip() else []
    for turn in turns:
        role = _written_role(turn)
        for message in read_turn(turn):
            last = messages[-1] if messages else None
            if last and last["role"] == message["role"] == "system" and (prompt or role == "developer"):
                last["content"] = "\n\n".join(filter(None, dict.fromkeys([last["content"], message["content"]])))
            elif last and role in _CALLING_ROLES and _is_same_speech(last, message):
                last["tool_calls"] = last.get("tool_calls", []) + message.get("tool_calls", [])
            else:
                messages.append(message)
    return messages


def read_turn(turn: Turn) -> list[Message]:
    """One message, after any tool results that the turn carries as parts."""
    given = {key.lower(): value for key, value in turn.items() if value is not None}
    written_role, content = _written_role(turn), _first(given, _CONTENT_KEYS)
    if not written_role:
        raise UnusableRow(Status.MALFORMED, "A turn has no role.")
    role = _ROLES.get(written_role, written_role)
    calls = [call for key in _CALL_KEYS for call in objects_in(given.get(key))]
    if written_role in _CALLING_ROLES and not calls:
        calls, content = objects_in(content), None
    parts = _parts(content)
    calls += [body for kind, body in parts if kind in _CALL_PARTS]
    results = [_tool_result(body) for kind, body in parts if kind in _RESULT_PARTS]
    thoughts = [_first(given, _REASONING_KEYS), *(_thought(body) for kind, body in parts if kind in _REASONING_PARTS)]

    others = {key: value for key, value in given.items() if key not in _READ_KEYS}
    message = cast(Message, {"role": role, "content": _text(parts), **others})
    if (reasoning := "".join(map(as_text, thoughts))).strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    messages = results if results and is_blank(message) else [*results, message]
    if any(is_off(given[key]) for key in _TRAIN_MARKS if key in given) or any(
        given.get(key) in (True, "true") for key in _SKIP_MARKS
    ):
        for each in messages:
            each["trained"] = False
    return messages


def read_tools(value: object) -> list[dict[str, Any]]:
    """Tool definitions, in OpenAI's present form."""
    tools = from_cell(value)
    tools = tools.get("tools", tools) if isinstance(tools, dict) else tools
    return [_tool(each.get("toolSpec") or each) for each in objects_in(tools)]


def are_turns(value: object) -> bool:
    """Whether a value is a conversation, and not some other list of objects."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        return False
    roles = {_ROLES.get(role, role) for role in map(_written_role, value)}
    return bool(roles & {"user", "assistant"}) and "" not in roles


def text_in(content: object) -> str:
    return _text(_parts(content))


def with_text(turn: Turn, text: str) -> Turn:
    """The turn in its own form with other words, and without the reasoning that led to the old ones."""
    key = _key(turn, _CONTENT_KEYS) or ("value" if _key(turn, ("from",)) else "content")
    new: object = text
    if _are_parts(old := turn.get(key)):
        parts = [(part, _part(part)[0]) for part in cast(list, old)]
        model = next((part for part, kind in parts if kind in _TEXT_PARTS), {"type": "text"})
        worded = model | {_key(model, _TEXT_KEYS) or "text": text} if isinstance(model, dict) else text
        new = [*(part for part, kind in parts if kind in _CALL_PARTS + _RESULT_PARTS), worded]
    return {name: value for name, value in turn.items() if name.lower() not in _REASONING_KEYS} | {key: new}


def _key(turn: Turn, names: Sequence[str]) -> str | None:
    return next((key for name in names for key in turn if key.lower() == name and turn[key] is not None), None)


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _written_role(turn: Turn) -> str:
    return as_text(turn.get(_key(turn, _ROLE_KEYS) or "")).strip().lower()


def _is_same_speech(last: Message, call: Message) -> bool:
    """Formats that give each call a turn of its own mean it as part of what the assistant has just said."""
    return last["role"] == "assistant" and is_trained(last) == is_trained(call)


def _are_parts(content: object) -> bool:
    """Whether a list is content in parts, and not a JSON value such as a tool returns."""
    if not isinstance(content, list):
        return False
    known = (*_TEXT_PARTS, *_CALL_PARTS, *_RESULT_PARTS, *_REASONING_PARTS, *_SILENT_PARTS)
    kinds = [_part(part)[0] for part in content if isinstance(part, dict)]
    return not content or any(kind in known or _is_media(kind) for kind in kinds)


def _is_media(kind: str) -> bool:
    return kind.removeprefix("input_").startswith(("image", "audio", "video", "document", "file", "inline"))


def _part(part: object) -> tuple[str, Any]:
    """A part's kind, and the object that holds its fields."""
    if not isinstance(part, dict):
        return "text", {"text": part}
    if part.get("type"):
        return as_text(part["type"]), part
    filled = [key for key, value in part.items() if value is not None]
    kind = filled[0] if len(filled) == 1 else "text" if "text" in filled else ""
    return kind, part[kind] if kind not in _TEXT_KEYS and isinstance(part.get(kind), dict) else part


def _parts(content: object) -> list[tuple[str, Any]]:
    if isinstance(content, dict) and content.get("type") == "text":
        content = [content]
    if not _are_parts(content):
        return [("text", {"text": content})]
    parts = [_part(part) for part in cast(list, content)]
    for kind, _ in parts:
        if kind not in (*_TEXT_PARTS, *_CALL_PARTS, *_RESULT_PARTS, *_REASONING_PARTS, *_SILENT_PARTS):
            raise UnusableRow(Status.NOT_TEXT, f"A turn has a part of the kind {kind!r}.")
    return parts


def _text(parts: Sequence[tuple[str, Any]]) -> str:
    return "".join(as_text(_first(body, _TEXT_KEYS)) for kind, body in parts if kind in _TEXT_PARTS)


def _thought(body: dict[str, Any]) -> object:
    return _first(body.get("reasoningText") or body, (*_REASONING_KEYS, *_TEXT_KEYS))


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    if not function.get("name"):
        raise UnusableRow(Status.MALFORMED, "A tool call has no name.")
    arguments = _first(function, ("arguments", "input", "args", "parameters"))
    with suppress(UnusableRow):  # some tools take free text, such as code
        arguments = from_cell(arguments)
    named = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    if function is call:
        identifier = _first(call, ("id", "toolUseId", "call_id"))
        return ({} if identifier is None else {"id": identifier}) | {"type": "function", "function": named}
    # Some templates print a call whole, so its keys keep their order.
    return {key: value for key, value in call.items() if value is not None} | {
        "type": "function",
        "function": function | named,
    }


def _tool_result(body: dict[str, Any]) -> Message:
    message: Message = {"role": "tool", "content": text_in(_first(body, ("content", "response")))}
    if (identifier := _first(body, ("tool_use_id", "toolUseId", "tool_call_id"))) is not None:
        message["tool_call_id"] = identifier
    return message


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    function = {key: value for key, value in tool.items() if key not in ("type", "input_schema", "inputSchema")}
    if isinstance(schema := _first(tool, ("input_schema", "inputSchema")), dict):
        function["parameters"] = schema.get("json", schema)
    return {"type": "function", "function": function}
