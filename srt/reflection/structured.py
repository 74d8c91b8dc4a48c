"""Replies as JSON, for servers that enforce a schema. Small models keep to no layout by themselves."""

import json
from collections.abc import Sequence
from dataclasses import replace

from srt.reflection.protocol import Part, Reply, Verdict
from srt.reflection.replies import without_reasoning

_LONGEST_CRITIQUE = 1000  # characters; llama.cpp refuses a schema whose bound is much higher
_LONGEST_REMINDER = 300


def response_format(parts: Sequence[Part], max_tokens: int) -> dict[str, object]:
    """A critique, then the parts. Small models ramble, so the critique gets about a quarter of the tokens at most."""
    fields: dict[str, object] = {"critique": {"type": "string", "maxLength": min(max_tokens, _LONGEST_CRITIQUE)}}
    for part in parts:
        if part.field == "assistant_reply":  # without a question just before it, a small model goes on reviewing
            fields.setdefault("user_question", {"type": "string", "maxLength": _LONGEST_REMINDER})
        fields[part.field] = {"type": "string"} | ({"enum": part.choices} if part.choices else {})
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def fields_in(reply: Reply, parts: Sequence[Part]) -> list[str] | None:
    """The text of each part, if the reply is JSON that has them all."""
    try:
        fields = json.loads(without_reasoning(reply.text) if reply.text.lstrip().startswith("<") else reply.text)
        return [fields[part.field].strip() for part in parts]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def as_tagged(reply: Reply, parts: Sequence[Part]) -> Reply:
    """The reply as a model that keeps to the tags would have written it, so that all are stored and read alike."""
    if reply.status != Verdict.ANSWERED or (texts := fields_in(reply, parts)) is None:
        return reply
    return replace(reply, text="".join(part.tagged(text) for part, text in zip(parts, texts, strict=True)))
